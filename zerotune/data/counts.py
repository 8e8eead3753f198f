"""What happened to a file's rows, and the notices that report it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from zerotune import console
from zerotune.data.encode import TOKEN_SPANS_THE_SEAM
from zerotune.data.witnesses import Witness
from zerotune.formats import Json
from zerotune.preprocess.detect import listed

# The keys of these two are stored in run.json.
DROPS = {
    "empty_answer": "with an empty answer",
    "all_masked": "in which no assistant turn counts in the loss",
    "identical_pair": "whose chosen and rejected answers are identical once tokenized",
    "identical_once_cut": "whose chosen and rejected answers differ only beyond --max_length",
    "too_long": "whose prompt leaves no room for an answer in --max_length",
    "long_prompt": "whose prompt is longer than --max_length",
    "long_row": "longer than --max_length",
    "image_cut": (
        "whose prompt is longer than --max_prompt_length and has an image, which is never truncated "
        "(raise the limit, or lower --max_pixels)"
    ),
    "no_prompt": "whose two answers share no prompt",
    "filtered": "for which the preprocessor returned None or an empty list",
    "low_rating": "with a rating below --min_rating",
    "tie": "whose answers are rated alike",
    "no_partner": "with only one answer to its prompt (the answers to a prompt must be in adjacent rows)",
    "no_best_reply": "with no best-ranked assistant message (such a row may still be part of other rows' prompts)",
    "undesirable": "labelled undesirable, which sft does not train on (--objective kto and csft do)",
    "empty_text": "with an empty text",
    "no_label": "with no label (--columns label= ignores the column, and trains a language model on the text)",
    "minus_one": "with the label -1, which marks an unlabelled row unless it is among the --classes",
}
REMARKS = {
    "answer_cut": "truncated the answer of {rows} on the right, with no EOS",
    "text_cut": "truncated the text of {rows}",
    "prompt_cut": "truncated the prompt of {rows} on the left (raise --max_prompt_length)",
    "turns_dropped": "left out the assistant turns of {rows} that end beyond --max_length",
    "document_split": "split {rows} into consecutive examples, with no token lost (see --document_length)",
    "less_safe": (
        "the more helpful answer of {rows} is chosen although the other is safer "
        "(--columns better_response_id=safer_response_id chooses the safer one)"
    ),
    "padding_removed": "removed the pad tokens at either end of {rows}",
    "empty_prompt": "kept {rows} with an empty prompt",
    "prefill_closed": (
        "the prompt of {rows} ends with an assistant turn, which is closed, so the completion is a new turn "
        "(to have it continued, write the prompt as text, with the template's tokens)"
    ),
    "answer_stripped": (
        "the chat template has no place for some assistant text of {rows}, such as text beside a tool call, "
        "so that text is not trained on (see --chat_template)"
    ),
    "reasoning_lost": (
        "the chat template drops reasoning from {rows}, so that reasoning is not trained on "
        "(see --chat_template and --chat_template_kwargs)"
    ),
    "reasoning_restored": (
        "the chat template leaves the reasoning of {rows} out of a finished turn, so it is written there in the "
        "template's own markup"
    ),
    "reasoning_as_text": (
        "the chat template has no place for the reasoning of {rows}, so it is written between <think> tags before "
        "the answer. The export's template does the same"
    ),
    "two_reasonings": (
        "a turn has reasoning in two places in {rows}: only one key is used, and <think> tags stay in the text "
        "(keep one of the two)"
    ),
    "call_lost": (
        "the chat template drops a tool call from {rows}, so that call is not trained on (see --chat_template)"
    ),
    "prompt_stripped": "the chat template leaves out system or user text of {rows} (see --chat_template)",
    "no_end_of_turn": (
        "there is no end-of-turn token in {rows}, so the model will not learn to stop (see --chat_template)"
    ),
    "stop_appended": (
        "the chat template ends the turns of {rows} with no stop token, so one is appended to each "
        "(if the template has its own, add it with --special_tokens)"
    ),
    "thinking_on": "turned thinking on for the requests with reasoning in {rows} (see --chat_template_kwargs)",
    "thinking_off": "turned thinking off for the requests without reasoning in {rows} (see --chat_template_kwargs)",
    "reasoning_block": (
        "the generation prompt opens a reasoning block that the chat template omits from the turns of {rows}, "
        "so each turn's reasoning is written there, even if it is empty, and the block is closed"
    ),
    "unused_key": "nothing uses the message key '{name}' in {rows} (a turn is masked with \"weight\": 0)",
    "unused_variable": "the chat template has no variable '{name}', which chat_template_kwargs sets for {rows}",
    "quoted_boolean": (
        "chat_template_kwargs sets '{name}' to text for {rows}, which a template does not read as true or false "
        "(remove the quotes)"
    ),
    # These two are only in the counts of stored runs, since such rows are refused.
    "weight_ignored": "a turn's weight is neither 0 nor 1 in {rows}, and counts as 1",
    "prompt_weighted": "a turn that is not the assistant's is marked for the loss in {rows}, and is not trained on",
    "null_arguments": (
        "a tool call has null arguments in {rows}, which are trained on as they are "
        "(`datasets` adds them where calls differ in their arguments; store arguments as JSON text to avoid that)"
    ),
    "not_templated": (
        "the model has a chat template, which is not applied to the plain text of {rows} "
        "(pass --apply_chat_template if the model will be used for chat)"
    ),
    "system_folded": (
        "the chat template has no system turn, so the system text of {rows} goes before the first question"
    ),
    "header_differs": (
        "the answer of {rows} does not begin as the template's generation prompt does, such as with <think>"
    ),
    "tools_as_text": (
        "the chat template ignores the tools or tool calls of {rows}, so they are written as JSON text. "
        "The export's template does the same"
    ),
    "calls_in_sequence": (
        "the chat template has no place for the parallel tool calls of {rows}, so they are made one after another. "
        "The export's template does the same"
    ),
    "first_call_only": (
        "the chat template has one tool call per turn, and the last turn of {rows} has several whose results "
        "are not given, so only the first of those is trained on"
    ),
    "stop_as_text": "an answer in {rows} spells a stop token, which is trained on as ordinary text",
    "special_strings": "special-token strings in {rows} become those tokens (remove them if they are meant as text)",
    "rejected_unused": "sft does not use the rejected answer of {rows} (--objective dpo does)",
}
OVER_MAX_LENGTH = frozenset(
    ("identical_once_cut", "too_long", "long_prompt", "long_row", "answer_cut", "text_cut", "turns_dropped")
)
"""What a higher --max_length would avoid."""
LISTED_BAD_ROWS = 1000
_MOST_REMARKS = 100
_SHOWN_ROWS = 5
_SHOWN_FILE_REMARKS = 5
_SHOWN_BAD_ROWS = 20


def _advice(needed_length: int, context_length: int | None) -> str:
    """What would keep every row whole, as the end of a notice."""
    if not needed_length:
        return ""
    if context_length and needed_length > context_length:
        return (
            f". Keeping all takes a model that reads {needed_length:,} tokens, and this one reads {context_length:,} "
            "(if it has rotary embeddings, --rope_scaling extends that)"
        )
    return f". --max_length {needed_length} would keep all"


def remark_in_words(what: str, rows: str) -> str:
    """The message for a key of `REMARKS`, which may have a name after a colon. `rows` says what it applies to."""
    remark, _, name = what.partition(":")
    return REMARKS[remark].format(rows=rows, name=name)


@dataclass
class RowCount:
    """How many rows something happened to."""

    count: int = 0
    rows: list[int] = field(default_factory=list)
    """The indices of the first few."""
    tokens: int = 0
    """How many tokens were truncated."""
    needed_length: int = 0
    """For one of `OVER_MAX_LENGTH`, a length in which all of these rows would fit whole."""

    @property
    def _noun(self) -> str:
        return "rows" if self.count > 1 else "row"

    @property
    def amount(self) -> str:
        return f"{self.count:,} {self._noun}"

    def __str__(self) -> str:
        text = f"{self._noun} {console.some(self.rows, self.count)}"
        if self.tokens > 1:
            text += f"; {self.tokens:,} tokens are left out"
        elif self.tokens:
            text += f"; {self.tokens:,} token is left out"
        return text


@dataclass
class Counts:
    """What was found in one file or split. A run's tokens store these fields."""

    format: str = ""
    kind: str = ""
    """The rows' kind in the file: one of `shapes.Kind`. The objective may turn them into another."""
    chat: bool = False
    tools: bool = False
    columns: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    rows: int = 0
    examples: int = 0
    bad: int = 0
    bad_rows: list[str] = field(default_factory=list)
    dropped: dict[str, RowCount] = field(default_factory=dict)
    remarks: dict[str, RowCount] = field(default_factory=dict)
    file_remarks: list[str] = field(default_factory=list)
    has_headings: bool = False
    """Whether any row is trained on with Alpaca's "### Instruction:" prompt."""
    witnesses: list[Witness] = field(default_factory=list)
    files_read: dict[str, str] = field(default_factory=dict)
    """The checksum of each file that the user's preprocessor has read, by its path from the preprocessor's folder."""
    image_rules: str = ""
    """In a run that reads images, `ImageRules.identity`."""
    has_images: bool = False
    unused_images: dict[str, str] = field(default_factory=dict)
    """The stamp of each image file that is in no example, because it is unreadable or was dropped, by its path."""
    declared_classes: list[str] = field(default_factory=list)
    """The names of its ClassLabel column, if that holds the labels."""

    def __post_init__(self) -> None:
        # This is not a field, so that it stays out of run.json.
        self._last_row: dict[str, int] = {}

    def summary(self) -> Json:
        """The fields for run.json, which holds no text of the data."""
        fields = asdict(self)
        for name in ("witnesses", "files_read", "image_rules", "has_images", "unused_images", "declared_classes"):
            del fields[name]
        return fields

    def add(self, what: str, row: int, tokens: int = 0, needed_length: int = 0) -> None:
        """Count a row under a key of `DROPS` or `REMARKS`. A remark may have a name after a colon."""
        # The names come from the data, which may have any number of them.
        if ":" in what and what not in self.remarks and len(self.remarks) >= _MOST_REMARKS:
            return
        tally = self.dropped if what in DROPS else self.remarks
        if what not in tally:
            tally[what] = RowCount()
        entry = tally[what]
        entry.tokens += tokens
        if what in OVER_MAX_LENGTH:
            entry.needed_length = max(entry.needed_length, needed_length)
        if what not in DROPS and self._last_row.get(what) == row:  # One row may make several examples.
            return
        self._last_row[what] = row
        entry.count += 1
        if len(entry.rows) < _SHOWN_ROWS:
            entry.rows.append(row)

    @property
    def needed_length(self) -> int:
        """A length in which all rows would fit whole, or 0 if they do."""
        return max((rows.needed_length for rows in (self.dropped | self.remarks).values()), default=0)

    def notices(self, context_length: int | None = None, needed_length: int = 0) -> Iterator[str]:
        """One message for each thing that the user should know. `needed_length` is that of the run's other files."""
        on_length = _advice(max(needed_length, self.needed_length), context_length)
        if self.has_images:
            on_length += ". An image is never truncated, and --max_pixels gives it fewer tokens"
        advice = dict.fromkeys(OVER_MAX_LENGTH, on_length)
        yield from self.file_remarks[:_SHOWN_FILE_REMARKS]
        if self.unused_columns:
            yield f"columns not used: {listed(self.unused_columns)} (see --columns)"
        for what, rows in self.dropped.items():
            yield f"dropped {rows.amount} {DROPS[what]}: {rows}{advice.get(what, '')}"
        for what, rows in self.remarks.items():
            if what != TOKEN_SPANS_THE_SEAM:
                yield f"{remark_in_words(what, rows.amount)}: {rows}{advice.get(what, '')}"
        if self.bad:
            lines = [f"skipped {self.bad:,} bad rows:", *self.bad_rows[:_SHOWN_BAD_ROWS]]
            not_shown = self.bad - _SHOWN_BAD_ROWS
            if not_shown > 0:
                lines.append(f"... and {not_shown:,} more; run.json lists the first {LISTED_BAD_ROWS:,}")
            yield "\n  ".join(lines)
