"""A digest of a model's stored weights, by which an adapter recognises the base model that it was trained on.

It does not depend on the folder's name, on how safetensors files are sharded, or on the precision of the run.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from zerotune import console, ownership
from zerotune.errors import UserError, first_line

_READ_BYTES = 8 << 20


class _Span(NamedTuple):
    label: str
    path: Path
    start: int
    stop: int


def _spans(path: Path) -> Iterator[_Span]:
    """One span per tensor of a safetensors file. A pickled file is one span."""
    if path.suffix != ".safetensors":
        yield _Span(path.name, path, 0, path.stat().st_size)
        return
    with path.open("rb") as file:
        # A safetensors file is the length of its header in 8 bytes, the header as JSON, and then the tensors' data.
        header_bytes = int.from_bytes(file.read(8), "little")
        header_bytes = min(header_bytes, path.stat().st_size)  # A damaged file may claim any length.
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, tensor in header.items():
            start, stop = tensor["data_offsets"]
            label = f"{name} {tensor['dtype']} {tensor['shape']}"
            yield _Span(label, path, data_start + start, data_start + stop)


def _hash(span: _Span) -> str:
    digest = xxhash.xxh3_128(span.label.encode())
    with span.path.open("rb") as file:
        file.seek(span.start)
        for offset in range(span.start, span.stop, _READ_BYTES):
            digest.update(file.read(min(_READ_BYTES, span.stop - offset)))
    return digest.hexdigest()


def hash_share(files: Sequence[Path], share: int = 0, shares: int = 1) -> list[str]:
    """The hashes of one share of the tensors, so that the ranks can divide the reading among them."""
    try:
        spans: list[_Span] = []
        for path in files:
            spans.extend(_spans(path))
        # The same order on every rank puts each span into exactly one share.
        spans.sort()
        return [_hash(span) for span in spans[share::shares]]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"the weights in {files[0].parent} cannot be loaded: {first_line(error)}") from None


def digest(shares: Iterable[list[str]]) -> str | None:
    """Combine the ranks' hashes into one digest, or None if no weights were found."""
    # Sorting makes the digest the same on any number of ranks.
    hashes = sorted(itertools.chain.from_iterable(shares))
    if not hashes:
        return None
    return xxhash.xxh3_128_hexdigest("".join(hashes).encode())


def check_adapter(adapter: str, base: str, found: str | None) -> None:
    """Refuse an adapter that zerotune exported if the base model that it names now has other weights."""
    origin = ownership.read_origin(Path(adapter))
    if not origin:
        return
    recorded = origin.get("base")
    if not recorded or not found or recorded["digest"] == found:
        return
    if Path(recorded["name"]).resolve() != Path(base).resolve():
        console.notice(f"{adapter} was trained on {recorded['name']}, and {base} has other weights")
        return
    raise UserError(
        f"the base model {base} has changed since the adapter {adapter} was trained on it. Name a copy of the "
        f"earlier weights: --model_name COPY --load_lora_from {adapter}."
    )
