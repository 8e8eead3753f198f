"""Run a chat template on plain messages without `apply_chat_template`, whose copying of them takes most of its time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from zerotune.preprocess.fields import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def is_plain(turns: list[Message]) -> bool:
    """Whether each message is a role and a text, which transformers would pass to the template unchanged."""
    return bool(turns) and all(len(turn) == 2 and type(turn["content"]) is str for turn in turns)


class DirectTemplate:
    """The template as transformers compiles it, in its sandbox, with the variables that transformers would set."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str, kwargs: Mapping[str, object]) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._template = _compile_jinja_template(source)
        given = {"tools": None, "documents": None, **tokenizer.special_tokens_map, **kwargs}
        self._variables = {**self._template.globals, **given}

    def render(self, turns: list[Message], generation: bool) -> str:
        """The text of a conversation that `is_plain`."""
        variables = self._variables | {"messages": turns, "add_generation_prompt": generation}
        # `Template.render` would merge the globals into the variables on every call. Here they are merged only once.
        context = self._template.new_context(variables, shared=True)
        return "".join(self._template.root_render_func(context))
