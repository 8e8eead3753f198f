"""Choose the chat template of an export, by rendering training rows with each candidate and comparing the tokens."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune import console
from zerotune.data.chat import jinja
from zerotune.data.chat.template import ChatTemplate, Conversation, TemplateLimit
from zerotune.data.encode import Encoder
from zerotune.data.long_text import LONG_TEXT
from zerotune.data.text import TextTokenizer
from zerotune.data.tokenizer import has_own_template
from zerotune.data.witnesses import Witness, digest_of
from zerotune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Source = str | dict[str, str]
"""A template's text, or several by their names."""


class ServedTemplate(NamedTuple):
    """The template that an export gets."""

    source: Source | None
    exact: Sequence[Witness] = ()
    """The witnesses whose messages and tools give the trained prompt as they are."""
    ambiguous: Sequence[Witness] = ()
    """Instruction rows whose message does not show where the input starts, so that it needs the key `input`."""
    wrong: Sequence[Witness] = ()

    def announce(self, is_new_run: bool) -> None:
        """Refuse a new run whose export would not serve what it trains. A stored run is never stopped for it."""
        if self.ambiguous:
            rows = console.counted(sum(witness.rows for witness in self.ambiguous), "row")
            console.notice(
                f"for {rows} such as row {self.ambiguous[0].row}, a message's blank lines do not show where the input "
                'starts. To serve one with its trained prompt, send {"role": "user", "content": INSTRUCTION, "input": '
                "INPUT}"
            )
        if self.wrong:
            problem = (
                f"no chat template for the export gives row {self.wrong[0].row} the prompt that it is trained with"
            )
            if is_new_run:
                raise UserError(f"{problem}. Choose another template with --chat_template.")
            console.notice(problem)


def _served_ids(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> list[int]:
    if len(prompt) >= LONG_TEXT:  # The call that a server makes would take 500 bytes for each token.
        return TextTokenizer(tokenizer).bare([prompt])[0]
    return tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]


def _mismatches(template: ChatTemplate, witnesses: Sequence[Witness], **kwargs: bool) -> list[Witness]:
    wrong = []
    for witness in witnesses:
        try:
            request = Conversation(witness.messages, witness.tools, kwargs | witness.kwargs, witness.images)
            text = template.render(request, generation=True)
        except TemplateLimit:
            text = ""
        if digest_of(_served_ids(template.tokenizer, text)) != witness.prompt_digest:
            wrong.append(witness)
    return wrong


def with_template(tokenizer: "PreTrainedTokenizerBase", source: Source | None) -> "PreTrainedTokenizerBase":
    """A tokenizer that shares everything with this one but its chat template."""
    other = copy.copy(tokenizer)
    other.chat_template = source
    return other


def _best(
    encoder: Encoder, sources: Iterator[Source], witnesses: Sequence[Witness]
) -> tuple[ChatTemplate, list[Witness]]:
    """The first candidate that is exact for the most rows, and the witnesses for which it is not."""
    tried = []
    for source in sources:
        template = ChatTemplate(with_template(encoder.tokenizer, source), encoder.rules.date)
        wrong = _mismatches(template, witnesses)
        tried.append((template, wrong))
        if not wrong:
            break
    return min(tried, key=lambda candidate: sum(witness.rows for witness in candidate[1]))


def _with_headings(encoder: Encoder) -> Iterator[Source]:
    opening = "".join(encoder.tokenizer.convert_ids_to_tokens(encoder.text.opening))
    # SentencePiece puts a space before a text, but not after a BOS that the text spells.
    for space, input_starts in itertools.product(("", " "), jinja.INPUT_STARTS):
        yield jinja.with_headings(opening + space, input_starts)


def _for_chats(encoder: Encoder) -> Iterator[Source]:
    """The run's template, with ever more lines before it."""
    chat = encoder.chat
    own = encoder.tokenizer.chat_template
    switch = chat.template.thinking_switch
    switches: list[dict[str, bool]] = [{}]
    if switch and switch not in chat.template.kwargs:
        switches.append({switch: not chat.template.thinks_by_default})
    rewriting = jinja.rewriting(chat.adaptation, encoder.rules.system_prompt, chat.template.needs_typed_parts)
    for variables, lines in itertools.product(switches, ("", rewriting)):
        lines = jinja.defaults(variables | chat.template.kwargs) + lines
        if isinstance(own, dict):
            yield {name: jinja.after_preamble(lines, text) for name, text in own.items()}
        else:
            yield jinja.after_preamble(lines, own)


def choose_template(encoder: Encoder, witnesses: Sequence[Witness], has_chats: bool) -> ServedTemplate:
    """The template for a run whose training data has these witnesses."""
    of_chats = [witness for witness in witnesses if not witness.has_headings]
    if witnesses and not of_chats:
        template, ambiguous = _best(encoder, _with_headings(encoder), witnesses)
        exact = [witness for witness in witnesses if witness not in ambiguous]
        return ServedTemplate(template.tokenizer.chat_template, exact, ambiguous)
    if not has_chats:  # Raw text says nothing of how to serve messages, so the source's template, or none, stays.
        return ServedTemplate(encoder.tokenizer.chat_template if has_own_template(encoder.tokenizer) else None)

    template, others = _best(encoder, _for_chats(encoder), of_chats)
    exact = [witness for witness in of_chats if witness not in others]
    switch = encoder.chat.template.thinking_switch
    if switch:  # In data with and without reasoning, each request sets the switch.
        for value in (True, False):
            others = _mismatches(template, others, **{switch: value})
    return ServedTemplate(template.tokenizer.chat_template, exact, wrong=others)


def check_saved(served: ServedTemplate, saved: "PreTrainedTokenizerBase", encoder: Encoder) -> None:
    """Raise a UserError unless the tokenizer, as loaded from an export's files, gives the trained prompts."""
    wrong = _mismatches(ChatTemplate(saved, encoder.rules.date), served.exact)
    if wrong:
        raise UserError(
            f"transformers would load the export's tokenizer as a {type(saved).__name__} that does not give row "
            f"{wrong[0].row} the tokens that it is trained on. Use the model's own tokenizer, with --chat_template and "
            "--special_tokens for any changes."
        )
