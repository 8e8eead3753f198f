"""`zerotune report`: draw one or more runs as a web page."""

from collections.abc import Sequence
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.settings.flags import Parser


def main(words: Sequence[str]) -> None:
    """Write the report of the runs that are named."""
    parser = Parser(
        "report", "Draw one run, or several overlaid, as one self-contained web page.", "RUN... [--output FILE]"
    )
    parser.add_argument("runs", type=disk.user_path, nargs="+", metavar="RUN", help="A run's output folder.")
    parser.add_argument(
        "--output",
        type=disk.user_path,
        metavar="FILE",
        help="Default: report.html, in the run's folder if there is one run.",
    )
    parsed = parser.read(words)
    console.quiet_libraries()
    from zerotune.report.page import write_report

    destination = parsed.output
    if destination is None:
        destination = parsed.runs[0] if len(parsed.runs) == 1 else Path()
    if destination.is_dir():
        destination = destination / ownership.REPORT
    write_report(parsed.runs, destination)
    console.say(f"Wrote {destination}")
