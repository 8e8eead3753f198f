"""What happened to a file's rows, and how it is told."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from zerotune import console

DROPS = {
    "empty_answer": "with an empty answer",
    "identical_pair": "whose chosen and rejected are identical",
    "identical_once_cut": "whose chosen and rejected differ only past --max_length (raise it)",
    "too_long": "whose prompt leaves no room for an answer (raise --max_length, or set --max_prompt_length)",
    "no_prompt": "whose two sides share no prompt",
    "filtered": "for which the preprocessor returned None",
    "undesirable": "labelled undesirable, which sft does not learn (--objective kto and csft use them)",
}
REMARKS = {
    "answer_cut": "have the answer cut on the right, with no EOS (raise --max_length)",
    "prompt_cut": "have the prompt cut on the left (raise --max_prompt_length)",
    "empty_prompt": "have an empty prompt, and are kept",
    "answer_stripped": "have assistant text that the chat template strips, so it is not learned (see --chat_template)",
    "prompt_stripped": "have system or user text that the chat template leaves out (see --chat_template)",
    "no_end_of_turn": "end with no end-of-turn token, so the model will not learn to stop (see --chat_template)",
    "system_folded": "have system text, which the chat template has no place for, put in front of the first question",
    "header_differs": (
        "have an answer that does not begin as the template's generation prompt does, such as with <think>"
    ),
    "tools_as_text": "have tools or calls that the chat template ignores, rendered as JSON text instead",
    "special_strings": "hold special-token strings, which become those tokens (remove them if they are meant as text)",
    "rejected_unused": "have a rejected answer, which sft does not use (--objective dpo does)",
}
LISTED_BAD_ROWS = 1000


@dataclass
class Tally:
    count: int = 0
    rows: list[int] = field(default_factory=list)
    """The first few."""

    def __str__(self) -> str:
        return f"{'rows' if self.count > 1 else 'row'} {console.some(self.rows, self.count)}"


@dataclass
class Counts:
    format: str = ""
    kind: str = ""
    """single, pair or labelled: what the rows are, whatever the objective makes of them."""
    chat: bool = False
    columns: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    rows: int = 0
    examples: int = 0
    bad: int = 0
    bad_rows: list[str] = field(default_factory=list)
    dropped: dict[str, Tally] = field(default_factory=dict)
    remarks: dict[str, Tally] = field(default_factory=dict)
    file_remarks: list[str] = field(default_factory=list)

    def add(self, what: str, row: int) -> None:
        tally = (self.dropped if what in DROPS else self.remarks).setdefault(what, Tally())
        tally.count += 1
        if len(tally.rows) < 5:
            tally.rows.append(row)

    def surprises(self) -> Iterator[str]:
        yield from self.file_remarks[:5]
        if self.unused_columns:
            yield f"columns not used: {', '.join(self.unused_columns)} (see --columns)"
        yield from (f"dropped {tally.count:,} {DROPS[what]}: {tally}" for what, tally in self.dropped.items())
        yield from (f"{tally.count:,} {REMARKS[what]}: {tally}" for what, tally in self.remarks.items())
        if self.bad:
            lines = [f"skipped {self.bad:,} bad rows:", *self.bad_rows[:20]]
            if self.bad > 20:
                lines.append(f"... and {self.bad - 20:,} more; run.json lists the first {LISTED_BAD_ROWS:,}")
            yield "\n  ".join(lines)
