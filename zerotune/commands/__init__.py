"""One module a command, each with a `main(words)`."""

import argparse
from collections.abc import Sequence

from zerotune import console
from zerotune.data.corpus import check_sources
from zerotune.options import Settings, resolve
from zerotune.options.flags import Parser, given_values


def read_options(parser: Parser, words: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
    """Parse a command's own flags and the training flags, and check all that needs no library."""
    parsed = parser.add_options().read(words)
    settings = resolve(given_values(parsed), getattr(parsed, "ranks", None))
    if not settings.options.verbose:
        console.quiet_libraries()
    check_sources(settings.options)
    return parsed, settings
