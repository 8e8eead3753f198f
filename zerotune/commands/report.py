"""`zerotune report`: draw one or more runs as a web page."""

from collections.abc import Sequence
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.settings.flags import Parser


def main(words: Sequence[str]) -> None:
    """Write the report of the runs that are named."""
    parser = Parser(
        "report",
        "Draw one run, or several overlaid and ranked, as one self-contained web page.",
        "RUN... [--output FILE]",
    )
    parser.add_argument(
        "runs", type=disk.user_path, nargs="+", metavar="RUN", help="A run's output folder, or a folder of runs."
    )
    parser.add_argument(
        "--output",
        type=disk.user_path,
        metavar="FILE",
        help="Default: report.html, in the folder if only one is named.",
    )
    parsed = parser.read(words)
    console.quiet_libraries()
    from zerotune.report.page import write_report

    destination = parsed.output
    if destination is None:
        destination = parsed.runs[0] if len(parsed.runs) == 1 else Path()
    if destination.is_dir():
        destination = destination / ownership.REPORT
    ranking = write_report(parsed.runs, destination)
    if ranking:
        console.say(ranking.as_text())
    console.say(f"Wrote {destination}")
