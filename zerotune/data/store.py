"""Tokenized examples in an Arrow file: written a batch at a time, read memory-mapped."""

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from zerotune.data.example import Example, TokenSequence
from zerotune.data.images.record import ImageSpan, StoredImage
from zerotune.data.prefixes import common_length

# Runs store files of this schema, so a later release must still read each of its columns.
SCHEMA = pa.schema(
    {
        # An example's sequences lie end to end, each without the unlearned tokens that it takes from the one before.
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.uint8()),
        "lengths": pa.list_(pa.int32()),
        "taken": pa.list_(pa.int32()),
        "sides": pa.list_(pa.string()),
        "row": pa.int64(),
        "item": pa.int32(),  # It counts the examples that a preprocessor made of one row.
        "label": pa.int8(),  # It is -1 where there is none.
        "record": pa.large_binary(),
        # The remaining columns give statistics without reading the tokens.
        "prompt_length": pa.int32(),
        "sequences": pa.int32(),
        "longest": pa.int32(),
        "tokens": pa.int32(),
        "unshared_tokens": pa.int64(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "prompt_digest": pa.uint64(),
        # A file from before images lacks the remaining columns.
        "images": pa.large_binary(),  # It is JSON with the example's images and each sequence's spans, or empty.
        "image_count": pa.int32(),
        "image_tokens": pa.int32(),  # These are the placeholders of the example's distinct images.
        # A file from before classifiers lacks this one too.
        "class_name": pa.large_string(),
    }
)

_NO_LABEL = -1


def _label(example: Example) -> int:
    return _NO_LABEL if example.label is None else int(example.label)


def _taken(example: Example) -> list[int]:
    """For each sequence, how many of its first tokens are stored only with the sequence before it."""
    taken = [0]
    for previous, sequence in itertools.pairwise(example.sequences):
        # No loss mask is stored for these tokens, so they must end before the first target.
        first_target = int(sequence.loss_mask.argmax())
        taken.append(common_length(previous.input_ids, sequence.input_ids[:first_target]))
    return taken


def _digest(example: Example, taken: list[int]) -> int:
    """A hash of the tokens, the loss masks and the label or class. Checkpoints record it, so it cannot change."""
    starts = taken
    if len(taken) == 2:
        starts = [0, example.prompt_length]
    ids = []
    masks = []
    for sequence, start in zip(example.sequences, starts, strict=True):
        ids.append(sequence.keys[start:].tobytes())
        masks.append(sequence.loss_mask[start:].tobytes())
    content = b"".join(ids + masks)
    if len(taken) > 2:
        content += np.array(taken, np.int32).tobytes()
    content += example.record + example.class_name.encode()
    return xxhash.xxh3_64_intdigest(content, seed=_label(example) + 1)


def _prompt_digest(example: Example) -> int:
    prompt = example.sequences[0].keys[: example.prompt_length]
    if example.greetings:  # All chats may open alike, so what precedes the first real answer counts as the prompt.
        prompts = []
        for sequence in example.sequences:
            starts = np.flatnonzero(sequence.loss_mask[1:] & ~sequence.loss_mask[:-1]) + 1
            prompts += [sequence.keys[:start] for start in starts]
        prompt = prompts[min(example.greetings, len(prompts) - 1)]
    return xxhash.xxh3_64_intdigest(prompt.tobytes())


def _sides(example: Example) -> list[str]:
    return [sequence.side for sequence in example.sequences]


def _encoded_images(example: Example, images: list[StoredImage]) -> bytes:
    if not images:
        return b""
    index_of = {image.digest: index for index, image in enumerate(images)}
    spans = []
    for sequence in example.sequences:
        spans.append([(start, end, index_of[image.digest]) for start, end, image in sequence.images])
    return json.dumps({"images": images, "spans": spans}).encode()


def _decoded_images(encoded: bytes) -> tuple[list[StoredImage], list[tuple[ImageSpan, ...]]]:
    """An example's images, and the spans of each of its sequences."""
    stored = json.loads(encoded)
    images = [StoredImage(*fields) for fields in stored["images"]]
    images = [image._replace(grid=tuple(image.grid)) for image in images]
    spans = []
    for of_sequence in stored["spans"]:
        spans.append(tuple(ImageSpan(start, end, images[index]) for start, end, index in of_sequence))
    return images, spans


def _stored_tokens(examples: Sequence[Example], taken: list[list[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The token ids and the loss masks of all examples, end to end, and the offsets between the examples."""
    ids = []
    masks = []
    offsets = [0]
    total = 0
    for example, starts in zip(examples, taken, strict=True):
        for sequence, start in zip(example.sequences, starts, strict=True):
            ids.append(sequence.input_ids[start:])
            masks.append(sequence.loss_mask[start:])
            total += len(sequence) - start
        offsets.append(total)
    # Arrow packs booleans into bits, which NumPy could not read without a copy, so the masks are stored as bytes.
    return np.concatenate(ids), np.concatenate(masks).view(np.uint8), np.array(offsets, np.int32)


def to_batch(places: Sequence[tuple[int, int]], examples: Sequence[Example]) -> pa.RecordBatch:
    """The examples, of which there must be at least one, with the row and the item that each came from."""
    lengths = [list(map(len, example.sequences)) for example in examples]
    taken = list(map(_taken, examples))
    ids, masks, offsets = _stored_tokens(examples, taken)
    images = [example.images for example in examples]
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, ids),
        "loss_mask": pa.ListArray.from_arrays(offsets, masks),
        "lengths": lengths,
        "taken": taken,
        "sides": list(map(_sides, examples)),
        "row": [row for row, _ in places],
        "item": [item for _, item in places],
        "label": list(map(_label, examples)),
        "record": [example.record for example in examples],
        "prompt_length": [example.prompt_length for example in examples],
        "sequences": list(map(len, lengths)),
        "longest": list(map(max, lengths)),
        "tokens": [example.tokens for example in examples],
        "unshared_tokens": list(map(sum, lengths)),
        "targets": np.add.reduceat(masks, offsets[:-1], dtype=np.int32),
        "digest": list(map(_digest, examples, taken)),
        "prompt_digest": list(map(_prompt_digest, examples)),
        "images": list(map(_encoded_images, examples, images)),
        "image_count": list(map(len, images)),
        "image_tokens": [sum(image.placeholders for image in own) for own in images],
        "class_name": [example.class_name for example in examples],
    }
    return pa.record_batch([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def _mapped(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


class Store:
    """One table of tokenized examples: a file, which is memory-mapped, or a part of a stream, which is in memory."""

    def __init__(self, content: Path | pa.Table, name: str) -> None:
        self._content = content
        self.name = name
        self._table: pa.Table = _mapped(content) if isinstance(content, Path) else content
        self._columns = {name: self._table[name] for name in self._table.column_names}

    def __reduce__(self) -> tuple[object, ...]:
        """The default would pickle each column twice."""
        return Store, (self._content, self.name)

    @property
    def path(self) -> Path:
        assert isinstance(self._content, Path)
        return self._content

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def column(self, name: str) -> NDArray[np.int64]:
        """One of the numeric columns of `SCHEMA`."""
        if name not in self._columns:
            return np.zeros(len(self), np.int64)
        return self._columns[name].to_numpy().astype(np.int64)

    def class_names(self) -> NDArray[np.object_]:
        """Each example's `class_name`."""
        if "class_name" not in self._columns:
            return np.full(len(self), "", object)
        return self._columns["class_name"].to_numpy()

    def images(self) -> Iterator[StoredImage]:
        """The images of all examples, in order. One that several examples have comes several times."""
        for index in np.flatnonzero(self.column("image_count")):
            yield from _decoded_images(self._value("images", int(index)))[0]

    def added_token_ids(self, added: Collection[int]) -> tuple[set[int], set[int]]:
        """Those of the ids that occur in any example, and those that occur as a target."""
        anywhere: set[int] = set()
        as_target: set[int] = set()
        for batch in self._table.select(["input_ids", "loss_mask"]).to_batches():
            ids = batch.column("input_ids").values.to_numpy()
            mask = batch.column("loss_mask").values.to_numpy().view(bool)
            is_added = np.isin(ids, list(added))
            anywhere.update(np.unique(ids[is_added]).tolist())
            as_target.update(np.unique(ids[is_added & mask]).tolist())
        return anywhere, as_target

    def _value(self, name: str, index: int) -> Any:
        return self._columns[name][index].as_py()

    def _sequences(self, index: int) -> tuple[TokenSequence, ...]:
        stored_ids = self._columns["input_ids"][index].values.to_numpy()
        stored_mask = self._columns["loss_mask"][index].values.to_numpy().view(bool)
        lengths = self._value("lengths", index)
        taken = self._value("taken", index)
        sides = self._value("sides", index)
        sequences: list[TokenSequence] = []
        start = 0
        for length, shared, side in zip(lengths, taken, sides, strict=True):
            end = start + length - shared
            input_ids = stored_ids[start:end]
            loss_mask = stored_mask[start:end]
            if shared:  # Otherwise the arrays stay views of the file, and nothing is copied.
                input_ids = np.concatenate([sequences[-1].input_ids[:shared], input_ids])
                # The zeros of a long history take no memory for as long as they are not written.
                loss_mask = np.zeros(length, bool)
                loss_mask[shared:] = stored_mask[start:end]
            sequences.append(TokenSequence(input_ids, loss_mask, side))
            start = end
        encoded = self._value("images", index) if "images" in self._columns else b""
        if not encoded:
            return tuple(sequences)
        _, spans = _decoded_images(encoded)
        return tuple(replace(sequence, images=own) for sequence, own in zip(sequences, spans, strict=True))

    def example(self, index: int, key: int) -> Example:
        """The example at this index of the file, whose index in the whole pool is `key`."""
        label = self._value("label", index)
        row = self._value("row", index)
        return Example(
            sequences=self._sequences(index),
            prompt_length=self._value("prompt_length", index),
            label=None if label == _NO_LABEL else bool(label),
            key=key,
            origin=f"{self.name} row {row}",
            row=row,
            prompt_digest=self._value("prompt_digest", index),
            record=self._value("record", index),
            class_name=self._value("class_name", index) if "class_name" in self._columns else "",
        )
