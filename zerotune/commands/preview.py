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
from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.example import Example, TokenSequence
from zerotune.data.order import DataOrder
from zerotune.data.prefixes import common_length
from zerotune.data.tokenizer import load_tokenizer
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.packing.overlap import Overlap, in_words, sampled_steps
from zerotune.settings import Requested, Settings
from zerotune.settings.flags import Parser
from zerotune.training.data_defaults import data_defaults

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_IGNORED = -100
"""The label of a token that does not count in the loss."""
_LABELS = {None: "", True: "desirable", False: "undesirable"}
_LONGEST_BAR = 40
_SHORTEST_FOLD = 64
"""A shared prefix of fewer tokens is quicker to read than to look up."""
_LINE_TOKENS = 32
"""A fold ends at a line break, if one is among its last so many tokens."""
_REMEMBERED = 256
"""A sequence is compared with this many before it, so that showing all rows takes linear time."""


class _Shown(NamedTuple):
    title: str
    sequence: TokenSequence


def _in_file_order(corpus: Corpus) -> Iterator[tuple[str, int, Example]]:
    for part, keys in corpus.pool.keys_by_part():
        for key, row in zip(keys, part.store.column("row").tolist(), strict=True):
            yield part.store.name, row, corpus.pool[key]


def _text_up_to(tokenizer: "PreTrainedTokenizerBase", ids: list[int], end: int) -> str:
    """Prefixes are decoded, because a piece on its own may lose its leading space."""
    prefix = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
    if end < len(ids):  # A character whose bytes are split among tokens is shown with the token that completes it.
        prefix = prefix.rstrip("\N{REPLACEMENT CHARACTER}")
    return prefix


def _marked(
    tokenizer: "PreTrainedTokenizerBase", ids: list[int], labels: list[int], colour: bool, start: int = 0
) -> str:
    """The text from the token `start` on, with its targets marked."""
    text = ""
    shown = len(_text_up_to(tokenizer, ids, start))
    end = start
    for learned, run in itertools.groupby(label != _IGNORED for label in labels[start:]):
        end += len(list(run))
        prefix = _text_up_to(tokenizer, ids, end)
        piece = console.printable(prefix[shown:])
        shown = max(shown, len(prefix))
        if colour:
            text += f"\033[{'1;32' if learned else '2'}m{piece}\033[0m"
        else:
            text += f"⟦{piece}⟧" if learned else piece
    return text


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


def _as_json(example: Example, row: int, source: str | None) -> str:
    line: Json = {"row": row, "sequences": []}
    for sequence in example.sequences:
        ids, labels = sequence.as_lists()
        line["sequences"].append({"input_ids": ids, "labels": labels})
    if source is not None:
        line["source"] = source
    if example.label is not None:
        line["label"] = example.label
    return json.dumps(line)


def _repeated_length(sequence: TokenSequence, earlier: TokenSequence) -> int:
    """The length of their common prefix, up to the first target that the earlier sequence has not shown as one."""
    length = common_length(sequence.input_ids, earlier.input_ids)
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


def _show(example: Example, tokenizer: "PreTrainedTokenizerBase", colour: bool, shown: deque[_Shown]) -> None:
    sides = [sequence.side for sequence in example.sequences]
    for index, sequence in enumerate(example.sequences):
        title = [example.origin]
        if sequence.side or example.label is not None:
            title.append(sequence.side or _LABELS[example.label])
        count = sides.count(sequence.side)
        if count > 1:
            title.append(f"sequence {index - sides.index(sequence.side) + 1} of {count}")
        ids, labels = sequence.as_lists()
        console.say(f"--- {', '.join(title)}: {len(ids)} tokens, {len(ids) - labels.count(_IGNORED)} in the loss")
        folded, line = _fold(sequence, shown, tokenizer)
        if folded:
            console.say(line)
        print(_marked(tokenizer, ids, labels, colour, folded), end="\n\n")
        shown.append(_Shown(", ".join(title), sequence))


def _resolved(requested: Requested) -> Settings:
    """The options that decide the tokens, as training would resolve them."""
    from zerotune.model.loading.load import load_config, positions
    from zerotune.model.lora.stored_adapter import with_base_model

    derived = named_results(requested.settings(), recorded={})
    settings = requested.settings(derived)
    context_length = None
    with contextlib.suppress(UserError):  # A folder with only a tokenizer is enough for a preview.
        context_length = positions(load_config(with_base_model(settings.model_spec)))
    derived |= data_defaults(requested, settings, context_length)
    return replace(requested.settings(derived), context_length=context_length)


def main(words: Sequence[str]) -> None:
    """Tokenize the data, and print some rows and the statistics."""
    parser = Parser("preview", "Show the tokens and the loss mask.")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="Rows to show; 0 shows all. (default: 3)")
    parser.add_argument(
        "--json", action="store_true", help="One line of token ids and labels per row, and nothing else."
    )
    parsed, requested = read_request(parser, words)
    check_quickly(requested)
    if parsed.rows < 0:
        parser.error("--rows must be 0 or more")

    with contextlib.redirect_stdout(sys.stderr):  # A user's preprocessor may print.
        settings = _resolved(requested)
        tokenizer = load_tokenizer(settings.model_spec)
        corpus = load_corpus(settings.data_spec, tokenizer)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if not parsed.json:
        print(f"Tokens that count in the loss are {'green' if colour else 'in ⟦brackets⟧'}.\n")
    shown: deque[_Shown] = deque(maxlen=_REMEMBERED)
    for source, row, example in itertools.islice(_in_file_order(corpus), parsed.rows or None):
        if parsed.json:
            print(_as_json(example, row, source if len(corpus.pool.parts) > 1 else None))
        else:
            _show(example, tokenizer, colour, shown)
    sys.stdout.flush()
    with contextlib.redirect_stdout(sys.stderr if parsed.json else sys.stdout):
        console.say(_histogram(corpus.pool.column("tokens")) + "\n")
        corpus.announce(settings.objective_name or objectives.default_for(corpus.kind).name)
        if settings.speed.prefix_sharing and settings.speed.layout != "padded":
            order = DataOrder(corpus.train, settings.general, not settings.data.no_shuffle)
            saving = in_words(Overlap.of(sampled_steps(corpus, order)).shared_fraction)
            console.say(f"Prefix sharing: with {order.batch_size} examples in a packed micro-batch, it {saving}")
