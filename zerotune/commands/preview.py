"""`zerotune preview`: the tokens and the loss mask.

It loads no weights, and leaves the tokens in the cache for training.
"""

import contextlib
import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zerotune import console, objectives
from zerotune.checkpoint.results import named_results
from zerotune.commands import check_quickly, read_request
from zerotune.data.corpus import Corpus
from zerotune.data.example import Example, TokenSequence
from zerotune.data.images.record import ImageSpan
from zerotune.data.marked_text import LONGEST_UNABRIDGED, marked_text
from zerotune.data.order import DataOrder
from zerotune.data.prefixes import common_length
from zerotune.data.tokenizer import load_tokenizer
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.packing.overlap import Overlap, in_words, sampled_steps
from zerotune.preprocess.class_labels import class_indices
from zerotune.settings import Requested, Settings
from zerotune.settings.flags import Parser
from zerotune.training.classes import with_classes
from zerotune.training.data_defaults import data_defaults, new_corpus

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LABELS = {None: "", True: "desirable", False: "undesirable"}
_LONGEST_BAR = 40
_SHORTEST_FOLD = 64
"""A shared prefix of fewer tokens is quicker to read than to look up."""
_LINE_TOKENS = 32
"""A fold ends at a line break, if one is among its last so many tokens."""
_REMEMBERED = 256
"""A sequence is compared with this many before it, so that showing all rows takes linear time."""
_SEQUENCES_AT_EACH_END = 3
"""Of the sequences of a long chat, those between the first and the last so many are left out."""


class _Shown(NamedTuple):
    title: str
    sequence: TokenSequence


class _Display(NamedTuple):
    tokenizer: "PreTrainedTokenizerBase"
    colour: bool
    abridges: bool
    class_of_label: dict[str, str]


def _in_file_order(corpus: Corpus) -> Iterator[tuple[str, int, Example]]:
    for part, keys in corpus.pool.keys_by_part():
        for key, row in zip(keys, part.store.column("row").tolist(), strict=True):
            yield part.store.name, row, corpus.pool[key]


def _histogram(lengths: np.ndarray) -> str:
    edges = 2 ** np.arange(int(np.log2(lengths.min())), int(np.log2(lengths.max())) + 2)
    counts, _ = np.histogram(lengths, edges)
    rows = [["tokens", "examples"]]
    bars = [""]
    for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True):
        rows.append([f"{low:,}-{high - 1:,}", f"{count:,}"])
        bars.append("#" * int(np.ceil(_LONGEST_BAR * count / counts.max())))
    lines = console.table(rows).splitlines()
    return "\n".join(f"{line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True))


def _image_as_json(span: ImageSpan) -> Json:
    """`start` and `end` index the `input_ids`. Some models have separators between an image's placeholders."""
    image = span.image
    return {
        "name": image.name,
        "path": image.path,
        "width": image.width,
        "height": image.height,
        "start": span.start,
        "end": span.end,
        "placeholders": image.placeholders,
    }


def _image_in_words(number: int, span: ImageSpan) -> str:
    """The name is quoted, which also spells out a line break or any other control character in it."""
    image = span.image
    tokens = console.counted(span.end - span.start, "token")
    return f"image {number}: {image.name!r}, {image.width} x {image.height} pixels, {tokens}"


def _as_json(example: Example, row: int, source: str | None) -> Json:
    line: Json = {"row": row, "sequences": []}
    for sequence in example.sequences:
        ids, labels = sequence.as_lists()
        entry: Json = {"input_ids": ids, "labels": labels}
        if sequence.images:
            entry["images"] = list(map(_image_as_json, sequence.images))
        line["sequences"].append(entry)
    if source is not None:
        line["source"] = source
    if example.label is not None:
        line["label"] = example.label
    if example.class_name:
        line["label"] = example.class_name
    return line


def _repeated_length(sequence: TokenSequence, earlier: TokenSequence) -> int:
    """The length of their common prefix, up to the first target that the earlier sequence has not shown as one."""
    length = common_length(sequence.keys, earlier.keys)
    new_targets = np.flatnonzero(sequence.loss_mask[:length] & ~earlier.loss_mask[:length])
    return int(new_targets[0]) if len(new_targets) else length


def _fold(sequence: TokenSequence, shown: Sequence[_Shown], tokenizer: "PreTrainedTokenizerBase") -> tuple[int, str]:
    """How many of the first tokens need not be shown again, and the line that stands for them."""
    lengths = [_repeated_length(sequence, earlier.sequence) for earlier in shown]
    length = max(lengths, default=0)
    if length < _SHORTEST_FOLD:
        return 0, ""
    source = shown[lengths.index(length)].title
    if length < len(sequence):
        for end in range(length, length - _LINE_TOKENS, -1):
            if tokenizer.decode([int(sequence.input_ids[end - 1])]).endswith("\n"):
                length = end
                break
    targets = np.count_nonzero(sequence.loss_mask[:length])
    return length, f"[... {length:,} tokens as in {source}; {targets:,} of them in the loss]"


def _show_sequence(sequence: TokenSequence, title: str, display: _Display, shown: deque[_Shown]) -> None:
    console.say(f"--- {title}: {len(sequence)} tokens, {sequence.targets} in the loss")
    for number, span in enumerate(sequence.images, 1):
        console.say(_image_in_words(number, span))
    folded, line = _fold(sequence, shown, display.tokenizer)
    if folded:
        console.say(line)
    print(marked_text(display.tokenizer, sequence, display.colour, folded, display.abridges), end="\n\n")
    shown.append(_Shown(title, sequence))


def _show(example: Example, display: _Display, shown: deque[_Shown]) -> None:
    for side, of_side in itertools.groupby(example.sequences, key=lambda sequence: sequence.side):
        sequences = list(of_side)
        title = example.origin
        if side or example.label is not None:
            title += f", {side or _LABELS[example.label]}"
        if example.class_name:
            title += f", label {example.class_name!r}"
            named_class = display.class_of_label[example.class_name]
            if named_class != example.class_name:
                title += f", which is the class {named_class!r}"
        left_out = range(0)
        if display.abridges and example.longest > LONGEST_UNABRIDGED:
            left_out = range(_SEQUENCES_AT_EACH_END, len(sequences) - _SEQUENCES_AT_EACH_END)
        for index, sequence in enumerate(sequences):
            if index not in left_out:
                number = f", sequence {index + 1} of {len(sequences)}" if len(sequences) > 1 else ""
                _show_sequence(sequence, title + number, display, shown)
            elif index == left_out.start:
                targets = sum(sequences[other].targets for other in left_out)
                count = console.counted(len(left_out), "sequence")
                console.say(f"[... {count} not shown; {targets:,} tokens in the loss]\n")


def _print_text(corpus: Corpus, rows: int | None, display: _Display) -> None:
    if corpus.classes:
        print("A classifier learns each row's label from its last token, so no token is itself in the loss.\n")
    else:
        print(f"Tokens that count in the loss are {'green' if display.colour else 'in ⟦brackets⟧'}.\n")
    shown: deque[_Shown] = deque(maxlen=_REMEMBERED)
    for _, _, example in itertools.islice(_in_file_order(corpus), rows):
        _show(example, display, shown)


def lines_of(corpus: Corpus, rows: int) -> Iterator[Json]:
    """The token ids and labels of the first rows, or with 0 of all."""
    for source, row, example in itertools.islice(_in_file_order(corpus), rows or None):
        yield _as_json(example, row, source if len(corpus.pool.parts) > 1 else None)


def _resolved(requested: Requested) -> Settings:
    """The options that decide the tokens, as training would resolve them."""
    from zerotune.model.loading.load import load_config, positions
    from zerotune.training.named_models import base_and_adapter

    derived = named_results(requested.settings(), recorded={})
    derived |= base_and_adapter(requested.settings(derived))
    settings = requested.settings(derived)
    context_length = None
    try:
        context_length = positions(load_config(settings.model_spec))
    except UserError:  # A folder with only a tokenizer is enough for a preview, unless its context is to be scaled.
        if settings.model.rope_scaling:
            raise
    derived |= data_defaults(requested, settings, context_length)
    return replace(requested.settings(derived), context_length=context_length)


def _corpus(settings: Settings) -> Corpus:
    """The corpus of a new run, with its classes if it has any."""
    from zerotune.model.loading.classifier import stored_classes

    corpus = new_corpus(settings, load_tokenizer(settings.model_spec))
    if corpus.kind != "classification":
        return corpus
    stored: tuple[str, ...] = ()
    with contextlib.suppress(UserError):  # The folder may hold only a tokenizer.
        stored = stored_classes(settings.model_spec)
    return with_classes(corpus, settings.model_spec, stored)


def show(requested: Requested, rows: int, as_json: bool, abridges: bool) -> Corpus:
    """Tokenize the data, and print some rows and the statistics."""
    check_quickly(requested)
    if rows < 0:
        raise UserError("--rows must be 0 or more.")

    with contextlib.redirect_stdout(sys.stderr):  # A user's preprocessor may print.
        settings = _resolved(requested)
        corpus = _corpus(settings)
        tokenizer = corpus.pipeline.tokenizer
    if as_json:
        for line in lines_of(corpus, rows):
            print(json.dumps(line))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        class_of_label = {label: corpus.classes[index] for label, index in class_indices(corpus.classes).items()}
        _print_text(corpus, rows or None, _Display(tokenizer, colour, abridges, class_of_label))
    sys.stdout.flush()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        console.say(_histogram(corpus.pool.column("tokens")) + "\n")
        corpus.announce(settings.objective_name or objectives.default_for(corpus.kind).name)
        if settings.speed.prefix_sharing and settings.speed.layout != "padded":
            order = DataOrder(corpus.train, settings.general, not settings.data.no_shuffle)
            saving = in_words(Overlap.of(sampled_steps(corpus, order)).shared_fraction)
            console.say(f"Prefix sharing: with {order.batch_size} examples in a packed micro-batch, it {saving}")
    return corpus


def main(words: Sequence[str]) -> None:
    """Preview the data that the flags describe."""
    parser = Parser("preview", "Show the tokens and the loss mask.")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="Rows to show; 0 shows all. (default: 3)")
    parser.add_argument(
        "--json", action="store_true", help="One line of token ids and labels per row, and nothing else."
    )
    parser.add_argument("--unabridged", action="store_true", help="Also show the middle of a long row.")
    parsed, requested = read_request(parser, words)
    show(requested, parsed.rows, parsed.json, abridges=not parsed.unabridged)
