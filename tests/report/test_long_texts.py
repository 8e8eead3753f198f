"""The report stays small enough to open, whatever the length of a prompt."""

from zerotune.report.page import _shown


def test_a_huge_text_is_shown_without_its_middle():
    shown = _shown("start " + "a" * 5_000_000 + " end")
    assert len(shown) < 50_000 and shown.startswith("start ") and shown.endswith(" end")
    assert "[... 4,960,010 characters not shown]" in shown
