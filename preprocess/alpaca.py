"""Alpaca: `instruction`, `input`, `output`, and LLaMA-Factory's `system` and `history`."""

from .fields import BadRow, Format, Message, Prompt, Row, as_text, optional_text, required, text
from .turns import from_json

OPTIONAL = {"input": ("context",), "system": ("system_prompt",), "history": ()}


def layout(instruction: str, given: str = "") -> str:
    """The Alpaca prompt for an instruction and its optional input."""
    sections = f"### Instruction:\n{instruction}\n\n"
    if given:
        sections += f"### Input:\n{given}\n\n"
    return sections + "### Response:\n"


def prompt(row: Row) -> Prompt:
    """The row's prompt, after its system text and its history."""
    history = from_json(row.get("history"), "history") or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise BadRow("field 'history' is not a list of [instruction, response] pairs")
    # The prompt is built both as text and as turns, because a chat template may or may not be applied later.
    earlier = ""
    turns: list[Message] = []
    for turn in history:
        question = as_text(turn[0], "history")
        answer = as_text(turn[1], "history")
        earlier += f"{layout(question)}{answer}\n\n"
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    instruction = text(row, "instruction")
    given = optional_text(row, "input")
    turns.append({"role": "user", "content": "\n\n".join(filter(None, (instruction, given)))})
    laid_out = Prompt.of(earlier + layout(instruction, given), turns, optional_text(row, "system"))
    laid_out.instruction = instruction
    return laid_out


def convert(row: Row) -> Row:
    """Make a prompt and a completion of the row."""
    return {"prompt": prompt(row), "completion": required(row, "output")}


FORMAT = Format(
    "alpaca",
    convert,
    required={"instruction": (), "output": ("response", "completion", "answer")},
    optional=OPTIONAL,
    # A bare instruction and response is prompt/completion under other names.
    accepts=lambda columns: any(name in columns for name in ("output", "input", "context", "history")),
    has_headings=True,
)
