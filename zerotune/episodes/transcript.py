"""The tokens that lead from one turn of an episode to the next.

Sampled ids are never tokenized again. If the template only appends to a conversation, the next prompt is the last one,
the sampled ids, and what the template writes after the turn. If it rewrites the history, as Qwen3's drops earlier
reasoning, the next prompt is the one that a server would render, and the episode branches.

Which of the two holds is read off a skeleton of the conversation, in which each of the model's turns has marks in
place of its texts. So it does not depend on how the model has spelled them.
"""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.probes import REASONING, tool_call
from zerotune.data.chat.sampled import exact_text
from zerotune.data.chat.template import MARK, Conversation, TemplateLimit
from zerotune.episodes.episode import as_json
from zerotune.preprocess.fields import Message
from zerotune.preprocess.shapes import ParsedRow

_END_OF_REASONING = "</think>"


class Continuation(NamedTuple):
    """What the next turn is sampled after."""

    prompt: list[int]
    added: list[int]
    """The tokens of the new messages, with their markup. They count towards --max_completion_length."""


def _marked(message: Message, replies: Sequence[Message]) -> Message:
    """A turn of the same kind. It has a call for each result, so also for one that was malformed."""
    names = [reply.get("name", "tool") for reply in replies if reply["role"] == "tool"]
    turn: Message = {"role": "assistant", "content": "" if names else MARK}
    if names:
        turn["tool_calls"] = [tool_call(name, {"a": MARK}) for name in names]
    if message.get("reasoning_content"):
        turn["reasoning_content"] = REASONING
    return turn


def _without_structure(message: Message) -> Message:
    """A message that any template takes."""
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return {"role": message["role"], "content": "\n".join([message["content"], *calls])}


class Transcript:
    """The conversation of one episode, as its chat template renders it."""

    def __init__(self, chat: ChatEncoder, row: ParsedRow) -> None:
        """The row has the prompt's messages, the tools and the template's variables."""
        self.chat = chat
        self.row = row
        self.messages: list[Message] = []
        self.skeleton: list[Message] = list(row.prompt)
        self.skeleton_prompt = self._prompt(self.skeleton)

    def _conversation(self, turns: list[Message]) -> Conversation:
        return self.chat.conversation(turns, self.row, set())

    def _prompt(self, turns: list[Message]) -> str:
        return self.chat.template.render(self._conversation(turns), generation=True)

    def _ids(self, text: str) -> list[int]:
        return self.chat.text.bare([as_json(text)])[0]

    def opening_ids(self) -> list[int]:
        """The prompt of the first turn."""
        return self._ids(self._prompt(self.row.prompt))

    def _served(self) -> list[int]:
        try:
            return self._ids(self._prompt(self.row.prompt + self.messages))
        except TemplateLimit:  # A model may write what its own template refuses, such as a malformed call.
            return self._ids(self._prompt(self.row.prompt + list(map(_without_structure, self.messages))))

    def _ending(self, turn: Message) -> str:
        """What the model writes after the last text of such a turn, with the stop token."""
        conversation = self._conversation([*self.skeleton, turn])
        served = self.chat.per_turn.served.render(conversation, len(conversation.turns) - 1)
        return served.target.rpartition(MARK)[2]

    def _keeps_markup(self, message: Message, sampled: Sequence[int], written: str) -> bool:
        """Whether the history has all that the model has written around its texts, such as an empty reasoning block."""
        if message.get("reasoning_content") and REASONING not in written:
            return False
        text = exact_text(self.chat.template.tokenizer, sampled[:-1])
        in_message = json.dumps(message, ensure_ascii=False)
        markup = [token for token in (*self.chat.template.control_tokens, _END_OF_REASONING) if token in text]
        return all(token in written or token in in_message for token in markup)

    def _after_turn(self, sampled: Sequence[int], ending: str, rest: str) -> list[int] | None:
        """The tokens between the sampled ones and the next turn, or None if the turn cannot be continued."""
        stops = self.chat.stops
        stop = stops.pattern.search(ending)
        if not stop:
            return None
        # The stop token goes first, because some tokenizers would put a space before a text that stands alone.
        stop_ids = self._ids(stop.group())
        joint = self._ids(stop.group() + rest)
        if joint[: len(stop_ids)] != stop_ids:
            return None
        if list(sampled[-len(stop_ids) :]) == stop_ids:
            return joint[len(stop_ids) :]
        if stops.after_answer or stops.after_call:  # The stop token opens the next message, so no other will do.
            return None
        has_another_stop = sampled[-1] in self.chat.turn_tokenizer.stop_ids
        return joint[len(stop_ids) :] if has_another_stop else joint

    def extend(
        self, prompt: Sequence[int], sampled: Sequence[int], message: Message, replies: Sequence[Message]
    ) -> Continuation:
        """Add a turn and what answers it. Raises `TemplateLimit` if the template refuses the replies."""
        turn = _marked(message, replies)
        ending = self._ending(turn)
        before = self.skeleton_prompt
        self.skeleton += [turn, *replies]
        self.messages += [message, *replies]
        self.skeleton_prompt = self._prompt(self.skeleton)

        up_to_turn, _, tail = self.skeleton_prompt.rpartition(MARK)
        written = up_to_turn[len(before) :]
        # A template without parallel calls makes several turns of this one, with stop tokens between them.
        is_one_turn = not self.chat.stops.pattern.search(written)
        is_intact = up_to_turn.startswith(before) and is_one_turn and tail.startswith(ending)
        if is_intact and self._keeps_markup(message, sampled, written + ending):
            added = self._after_turn(sampled, ending, tail[len(ending) :])
            if added is not None:
                return Continuation([*prompt, *sampled, *added], added)
        after_ending = tail[len(os.path.commonprefix([tail, ending])) :]
        return Continuation(self._served(), self._ids(after_ending))
