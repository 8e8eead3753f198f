"""The tokens between turns, over real chat templates."""

import pytest

from tests.support import templates
from tests.support.templates import TOOLS, said
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.encode import Encoder
from zerotune.episodes.transcript import Transcript
from zerotune.preprocess.shapes import ParsedRow

QUICK = ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "deepseekv3", "gemma")
CALL = {"type": "function", "function": {"name": "tide_at", "arguments": {"port": "Cork"}}}
RESULT = said("tool", "High at noon.", name="tide_at")
QUESTION = said("user", "When is the tide?")


class Played:
    """An episode whose turns are written as the template would have them sampled."""

    def __init__(self, name):
        self.encoder = Encoder(templates.tokenizer(name), ChatRules())
        self.chat = self.encoder.chat
        self.parser = ResponseParser(self.chat, self.chat.turn_tokenizer.stop_ids)
        self.history = [QUESTION]
        self.transcript = Transcript(self.chat, self.row())
        self.prompt = self.transcript.opening_ids()

    def row(self):
        return ParsedRow("single", list(self.history), [], TOOLS)

    def as_sampled(self, turn):
        conversation = self.chat.conversation([*self.history, turn], self.row(), set())
        target = self.chat.per_turn.served.render(conversation, len(conversation.turns) - 1).target
        return self.chat.text.bare([target])[0]

    def answer(self, sampled, *replies):
        """Whether the next prompt continues the last one."""
        message = self.parser.parse(self.prompt, sampled, TOOLS)
        before = self.prompt + sampled
        self.prompt, self.added = self.transcript.extend(self.prompt, sampled, message, replies)
        self.history += [message, *replies]
        return self.prompt[: len(before)] == before

    def is_as_served(self):
        decode = self.encoder.tokenizer.decode
        return decode(self.prompt) == decode(self.encoder.prompt_ids(self.row()))


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in templates.NAMES]
)
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "Let me see."}], ids=["plain", "reasoning"])
def test_each_prompt_is_the_one_that_a_server_would_render(name, thought):
    played = Played(name)
    for turn, reply in [
        (said("assistant", "", tool_calls=[CALL], **thought), RESULT),
        (said("assistant", "", tool_calls=[CALL], **thought), RESULT),
        (said("assistant", "At noon.", **thought), said("user", "And tomorrow?")),
        (said("assistant", "", tool_calls=[CALL], **thought), RESULT),
    ]:
        played.answer(played.as_sampled(turn), reply)
        assert played.is_as_served()
        assert reply["content"] in played.encoder.tokenizer.decode(played.added)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_sampled_ids_are_kept_however_they_spell_their_text(name):
    played = Played(name)
    canonical = played.as_sampled(said("assistant", "", tool_calls=[CALL], reasoning_content="the cat"))
    tokenizer = played.encoder.tokenizer
    sampled = []
    for token in canonical:  # Each ordinary token is spelled letter by letter.
        pieces = (
            [[token]] if token in tokenizer.added_tokens_decoder else played.chat.text.bare([*tokenizer.decode(token)])
        )
        sampled += sum(pieces, [])
    assert sampled != canonical and played.answer(sampled, RESULT) and played.is_as_served()


def test_qwen3_branches_only_where_it_drops_reasoning():
    played = Played("qwen3")
    assert played.answer(played.as_sampled(said("assistant", "", tool_calls=[CALL], reasoning_content="a")), RESULT)
    assert not played.answer(played.as_sampled(said("assistant", "Noon.", reasoning_content="b")), QUESTION)
    assert "<think>" not in played.encoder.tokenizer.decode(played.prompt)


def test_a_turn_that_a_stop_string_has_ended_gets_the_templates_stop_token():
    played = Played("qwen2_5")
    sampled = played.as_sampled(said("assistant", "", tool_calls=[CALL]))[:-1]
    assert played.answer(sampled, RESULT) and played.is_as_served()


@pytest.mark.parametrize("name", QUICK)
def test_a_malformed_call_is_noticed_and_can_be_answered(name):
    played = Played(name)
    whole = played.as_sampled(said("assistant", "", tool_calls=[CALL]))
    text = played.encoder.tokenizer.decode(whole)
    broken = played.chat.text.bare([text[: text.index("Cork")]])[0] + whole[-1:]
    assert played.parser.has_broken_call(played.parser.parse(played.prompt, broken, TOOLS))
    for turn in (said("assistant", "", tool_calls=[CALL]), said("assistant", "At {noon}.")):
        assert not played.parser.has_broken_call(played.parser.parse(played.prompt, played.as_sampled(turn), TOOLS))
    played.answer(broken, said("tool", "It is malformed.", name="malformed_call"))
    assert "It is malformed." in played.encoder.tokenizer.decode(played.prompt)
