"""What happened to a file's rows, and the notices that report it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from zerotune import console

# The keys of these two are stored in run.json.
DROPS = {
    "empty_answer": "with an empty answer",
    "identical_pair": "whose chosen and rejected answers are identical",
    "identical_once_cut": "whose chosen and rejected answers differ only beyond --max_length (raise it)",
    "too_long": "whose prompt leaves no room for an answer (raise --max_length, or set --max_prompt_length)",
    "no_prompt": "whose two answers share no prompt",
    "filtered": "for which the preprocessor returned None",
    "undesirable": "labelled undesirable, which sft does not train on (--objective kto and csft do)",
}
REMARKS = {
    "answer_cut": "truncated the answer of {rows} on the right, with no EOS (raise --max_length)",
    "prompt_cut": "truncated the prompt of {rows} on the left (raise --max_prompt_length)",
    "empty_prompt": "kept {rows} with an empty prompt",
    "answer_stripped": (
        "the chat template strips assistant text from {rows}, so it is not trained on (see --chat_template)"
    ),
    "prompt_stripped": "the chat template leaves out system or user text of {rows} (see --chat_template)",
    "no_end_of_turn": (
        "there is no end-of-turn token in {rows}, so the model will not learn to stop (see --chat_template)"
    ),
    "system_folded": (
        "the chat template has no system turn, so the system text of {rows} goes before the first question"
    ),
    "header_differs": (
        "the answer of {rows} does not begin as the template's generation prompt does, such as with <think>"
    ),
    "tools_as_text": "the chat template ignores the tools or tool calls of {rows}, so they are written as JSON text",
    "special_strings": "special-token strings in {rows} become those tokens (remove them if they are meant as text)",
    "rejected_unused": "sft does not use the rejected answer of {rows} (--objective dpo does)",
}
LISTED_BAD_ROWS = 1000


@dataclass
class RowCount:
    """How many rows something happened to."""

    count: int = 0
    rows: list[int] = field(default_factory=list)
    """The indices of the first few."""

    @property
    def amount(self) -> str:
        return f"{self.count:,} {'rows' if self.count > 1 else 'row'}"

    def __str__(self) -> str:
        return f"{'rows' if self.count > 1 else 'row'} {console.some(self.rows, self.count)}"


@dataclass
class Counts:
    """What was found in one file or split. run.json stores these fields."""

    format: str = ""
    kind: str = ""
    """The rows' kind in the file: single, pair or labelled. The objective may turn them into another."""
    chat: bool = False
    columns: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    rows: int = 0
    examples: int = 0
    bad: int = 0
    bad_rows: list[str] = field(default_factory=list)
    dropped: dict[str, RowCount] = field(default_factory=dict)
    remarks: dict[str, RowCount] = field(default_factory=dict)
    file_remarks: list[str] = field(default_factory=list)

    def add(self, what: str, row: int) -> None:
        """Count a row under a key of `DROPS` or `REMARKS`."""
        rows = (self.dropped if what in DROPS else self.remarks).setdefault(what, RowCount())
        rows.count += 1
        if len(rows.rows) < 5:
            rows.rows.append(row)

    def notices(self) -> Iterator[str]:
        """One message for each thing that the user should know."""
        yield from self.file_remarks[:5]
        if self.unused_columns:
            yield f"columns not used: {', '.join(self.unused_columns)} (see --columns)"
        for what, rows in self.dropped.items():
            yield f"dropped {rows.amount} {DROPS[what]}: {rows}"
        for what, rows in self.remarks.items():
            yield f"{REMARKS[what].format(rows=rows.amount)}: {rows}"
        if self.bad:
            lines = [f"skipped {self.bad:,} bad rows:", *self.bad_rows[:20]]
            if self.bad > 20:
                lines.append(f"... and {self.bad - 20:,} more; run.json lists the first {LISTED_BAD_ROWS:,}")
            yield "\n  ".join(lines)
