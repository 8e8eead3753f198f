"""How the releases that stored only a digest of their tokens rendered conversations. See `migration.tokens`."""

from collections.abc import Callable, Hashable

from zerotune.data.chat.adapt import Adaptation
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.markup import SpelledStops
from zerotune.data.chat.messages import losses, split_reasoning
from zerotune.data.chat.one_text import Frame, Frames, OneText, Skeleton
from zerotune.data.chat.per_turn import IsTooLong, PerTurnChats, append_merged
from zerotune.data.chat.served import Served, ServedTurns
from zerotune.data.chat.template import ChatTemplate, Conversation, Rendered
from zerotune.data.text import TextTokenizer
from zerotune.preprocess.fields import BadRow, Message
from zerotune.preprocess.shapes import ParsedRow
from zerotune.preprocess.turns import NEW_SPELLING

_MOST_KINDS = 10_000


class _SwitchedByTurn(ServedTurns):
    def around_reasoning(self, header: str, opener: str, render: Callable[[Message], str]) -> tuple[str, str]:
        """Only a block that opens with a tag such as <think> is closed."""
        return "", ""

    def missing_reasoning(self, conversation: Conversation, index: int, prompt: str, written: str) -> str:
        """Reasoning that the template leaves out is not learned."""
        return ""

    def render(self, conversation: Conversation, index: int) -> Served:
        """Unless the user has set the thinking switch, it agrees with each turn, and not with its request."""
        template = self.template
        switch = template.thinking_switch
        serve = super().render
        if not switch or switch in conversation.kwargs or switch in template.kwargs:
            return serve(conversation, index)

        def switched(value: bool) -> Served:
            return serve(conversation._replace(kwargs={**conversation.kwargs, switch: value}), index)

        reasoning, _ = split_reasoning(conversation.turns[index])
        if reasoning and not template.thinks_by_default:
            with_thinking = switched(True)
            if reasoning in with_thinking.target:
                return with_thinking._replace(remarks=with_thinking.remarks | {"thinking_on"})
        served = serve(conversation, index)
        if served.remarks and not reasoning and template.thinks_by_default:
            without_thinking = switched(False)
            if not without_thinking.remarks:
                return without_thinking._replace(remarks=frozenset({"thinking_off"}))
        return served


class _FramesOfEarlierRows(OneText):
    """The first turn of each kind in the run's data decides the frame of all later ones."""

    def __init__(self, served: ServedTurns) -> None:
        super().__init__(served)
        self._frames: Frames = {}

    def kinds_and_frames(self, conversation: Conversation, learn: list[int]) -> tuple[dict[int, Hashable], Frames]:
        return Skeleton.of(conversation, learn).kinds(), self._frames

    def remember(self, frames: Frames, kind: Hashable, frame: Frame | None) -> None:
        if kind not in frames and len(frames) < _MOST_KINDS:
            frames[kind] = frame


class _TurnByTurn(PerTurnChats):
    def __init__(self, served: ServedTurns) -> None:
        super().__init__(served)
        self._of_earlier_rows = _FramesOfEarlierRows(served)

    def render(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: IsTooLong
    ) -> list[Rendered]:
        """The chat is one text, or else each turn is served."""
        if not learn:
            return []
        if len(learn) > 1:
            whole = self._of_earlier_rows.render(conversation, learn, remarks)
            if whole:
                return [whole]
        turns = conversation.turns
        sequences: list[Rendered] = []
        for index in learn:
            served = self.served.render(conversation, index)
            if sequences and turns[index - 1]["role"] == "user" and is_too_long(served.text[: served.start]):
                remarks.add("turns_dropped")
                break
            remarks |= served.remarks | losses(turns[index], served.target)
            append_merged(sequences, Rendered(served.text, [(served.start, served.end)]))
        return self.finished(sequences, conversation, learn)


class _SecondAdaptation(Adaptation):
    def __init__(self, template: ChatTemplate, arguments_as_text: bool) -> None:
        super().__init__(template, arguments_as_text)
        self.knows_reasoning = True  # Reasoning is left to the template, even if that drops it.
        self.knows_parallel_calls = True  # So are parallel calls.
        self.writes_two_calls = True

    def calls_as_text(self, turn: Message) -> str:
        """ShareGPT's calls keep their spelling."""
        return turn.get("calls_as_written") or super().calls_as_text(turn)


class _NeverHidden(SpelledStops):
    def hide(self, turn: Message) -> Message:
        """A turn ends at the first stop token that it spells."""
        return turn


class SecondChats(ChatEncoder):
    """Release ec0ed27."""

    def __init__(self, text: TextTokenizer, rules: ChatRules) -> None:
        super().__init__(text, rules)
        self.adaptation = _SecondAdaptation(self.template, self.template.needs_arguments_as_text)
        self.per_turn = _TurnByTurn(_SwitchedByTurn(self.template, self.stops, self.whole))
        self.spelled_stops = _NeverHidden(self.stops)

    def check_turn(self, turn: Message) -> None:
        """Any weight but 0 counts as 1, rendered text is templated again, and a message's media is ignored."""

    def check_losses(self, remarks: set[str]) -> None:
        """A row is trained on without the calls that the template leaves out."""


class _FirstAdaptation(_SecondAdaptation):
    def with_calls_as_text(self, turn: Message) -> Message:
        """The turn loses its other keys, such as its reasoning."""
        rewritten = super().with_calls_as_text(turn)
        return {key: value for key, value in rewritten.items() if key in ("role", "content", "weight")}


class FirstChats(SecondChats):
    """Release ecbaaa1."""

    def __init__(self, text: TextTokenizer, rules: ChatRules) -> None:
        super().__init__(text, rules)
        self.adaptation = _FirstAdaptation(self.template, arguments_as_text=False)

    def conversation(self, turns: list[Message], parsed: ParsedRow, remarks: set[str]) -> Conversation:
        """The messages go to the template as they are, and a row has no variables for it."""
        if any(NEW_SPELLING in turn for turn in turns):
            raise BadRow("the release that began this run reads no typed parts except text, and no newer layouts")
        return self.adaptation.apply(Conversation(turns, parsed.tools), remarks)
