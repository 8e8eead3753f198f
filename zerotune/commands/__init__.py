"""One module per command, each with a `main(words)`."""

import argparse
from collections.abc import Sequence

from zerotune import console
from zerotune.data.corpus import check_sources
from zerotune.settings import Requested, request
from zerotune.settings.flags import Parser, given_values


def add_ranks(parser: Parser) -> Parser:
    """Add `--ranks`, for a command that does not run under a launcher."""

    def count(text: str) -> int:
        if not 1 <= int(text) <= 1 << 16:
            raise argparse.ArgumentTypeError("it should be from 1 to 65536")
        return int(text)

    parser.add_argument(
        "--ranks", type=count, default=1, metavar="N", help="The number of ranks: one per GPU. (default: 1)"
    )
    return parser


def read_request(parser: Parser, words: Sequence[str]) -> tuple[argparse.Namespace, Requested]:
    """Parse a command's own flags and the training flags."""
    parsed = parser.add_options().read(words)
    requested = request(given_values(parsed), getattr(parsed, "ranks", None))
    if not requested.settings().general.verbose:
        console.quiet_libraries()
    return parsed, requested


def check_quickly(requested: Requested) -> None:
    """Make all checks that need no slow library, so that a mistake is answered at once."""
    check_sources(requested.checked().data)
