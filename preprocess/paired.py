"""Any format with one answer, and a rejected answer beside it, as in ms-swift's `rejected_response`."""

from dataclasses import replace

from . import pairs
from .fields import BadRow, Format, Row, required
from .shapes import as_turns, split_last_answer
from .turns import text_or_messages, with_system

_CHOSEN = ("chosen", *pairs.MORE_SIDES["chosen"])


def of(base: Format) -> Format:
    """The format in which the answer of `base` is the chosen one."""

    def convert(row: Row) -> Row:
        example = split_last_answer(base.convert(row))
        rejected = text_or_messages(required(row, "rejected"), "rejected")
        if "messages" in example:
            raise BadRow("the conversation is empty, so the rejected answer has no chosen one beside it")
        prompt = example.pop("prompt")
        chosen = example.pop("completion")
        if isinstance(rejected, list) and rejected[0]["role"] != "assistant":  # It is a whole conversation.
            whole = as_turns(prompt, "user") + as_turns(text_or_messages(chosen, "completion"), "assistant")
            return pairs.convert(example | {"chosen": whole, "rejected": with_system(rejected, row)})
        return example | {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    return replace(
        base,
        name=f"paired_{base.name}",
        convert=convert,
        required={**base.required, "rejected": pairs.MORE_SIDES["rejected"]},
        # A file that names its chosen answer as well belongs to one of the pair formats.
        accepts=lambda columns: base.accepts(columns) and not any(name in columns for name in _CHOSEN),
    )
