"""`zerotune preview`: what will be learned. It loads no weights, and leaves the tokens in the cache for training."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zerotune import console
from zerotune.commands import read_options
from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.example import Example
from zerotune.data.tokenizer import load_tokenizer
from zerotune.options.flags import Parser


def _in_file_order(corpus: Corpus) -> Iterator[tuple[str, int, Example]]:
    for piece in corpus.pool.pieces:
        for key, row in zip(piece.keys, piece.store.column("row").tolist(), strict=True):
            yield piece.store.name, row, corpus.pool[key]


def _marked(tokenizer: Any, ids: list[int], labels: list[int], colour: bool) -> str:
    """Decoded as prefixes of the whole, because a piece decoded alone may lose its leading space."""
    text, shown, end = "", 0, 0
    for learned, run in itertools.groupby(label != -100 for label in labels):
        end += len(list(run))
        prefix = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        piece, shown = console.printable(prefix[shown:]), len(prefix)
        if colour:
            text += f"\033[{'1;32' if learned else '2'}m{piece}\033[0m"
        else:
            text += f"⟦{piece}⟧" if learned else piece
    return text


def _histogram(lengths: np.ndarray) -> str:
    edges = 2 ** np.arange(int(np.log2(lengths.min())), int(np.log2(lengths.max())) + 2)
    counts, _ = np.histogram(lengths, edges)
    rows = [[f"{low:,}-{high - 1:,}", f"{count:,}"] for low, high, count in zip(edges, edges[1:], counts, strict=False)]
    lines = console.table([["tokens", "examples"], *rows]).splitlines()
    bars = ["", *("#" * int(np.ceil(40 * count / counts.max())) for count in counts)]
    return "\n".join(f"{line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True))


def main(words: Sequence[str]) -> None:
    parser = Parser("preview", "Show what will be learned. Takes the training flags.")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="Rows to show; 0 shows all. (default: 3)")
    parser.add_argument("--json", action="store_true", help="One line of token ids and labels a row, and nothing else.")
    parsed, settings = read_options(parser, words)
    if parsed.rows < 0:
        parser.error("--rows must be 0 or more")

    with contextlib.redirect_stdout(sys.stderr):  # a user's preprocessor may print
        tokenizer = load_tokenizer(settings.options)
        corpus = load_corpus(settings.options, tokenizer)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if not parsed.json:
        print(f"Learned tokens are {'green' if colour else 'in ⟦brackets⟧'}.\n")
    for source, row, example in itertools.islice(_in_file_order(corpus), parsed.rows or None):
        sequences = example.sequences()
        if parsed.json:
            line = {"row": row, "sequences": [{"input_ids": ids, "labels": labels} for ids, labels in sequences]}
            line |= {"source": source} if len(corpus.pool.pieces) > 1 else {}
            print(json.dumps(line | ({} if example.label is None else {"label": example.label})))
            continue
        sides = (
            [", chosen", ", rejected"]
            if len(sequences) == 2
            else [{None: "", True: ", desirable", False: ", undesirable"}[example.label]]
        )
        for side, (ids, labels) in zip(sides, sequences, strict=True):
            console.say(
                f"--- {example.origin}{side}: {len(ids)} tokens, {sum(label != -100 for label in labels)} learned"
            )
            print(_marked(tokenizer, ids, labels, colour), end="\n\n")
    sys.stdout.flush()
    with contextlib.redirect_stdout(sys.stderr if parsed.json else sys.stdout):
        console.say(_histogram(corpus.pool.column("length")) + "\n")
        corpus.announce()
