"""How a hook acts on its run."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from zerotune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from zerotune.distributed.ranks import Ranks

Action = Literal["save", "evaluate", "stop"]
WholeModel = Callable[[], contextlib.AbstractContextManager["PreTrainedModel"]]
_LEND = "lend the model"


class Control:
    """What `Hook.before_training` is given. A request is met as soon as the step that is under way has ended."""

    def __init__(self, folder: Path, total_steps: int, tokenizer: "PreTrainedTokenizerBase", desk: "HookDesk") -> None:
        self.folder = folder
        """The run's output folder."""
        self.total_steps = total_steps
        self.tokenizer = tokenizer
        self._desk = desk

    def save(self) -> None:
        """Ask for a checkpoint."""
        self._desk.requests.add("save")

    def evaluate(self) -> None:
        """Ask for an evaluation."""
        if not self._desk.can_evaluate:
            raise UserError("a hook has asked for an evaluation, and the run has no eval examples. See --eval_dataset.")
        self._desk.requests.add("evaluate")

    def stop(self) -> None:
        """End the run early, as if this step were its last: it is saved, evaluated and exported."""
        self._desk.requests.add("stop")

    def model(self) -> contextlib.AbstractContextManager["PreTrainedModel"]:
        """The transformers model with all its weights, to read or to generate with, for the length of a `with` block.

        It is in evaluation mode, without gradients, and must not be changed. Each rank needs room for all of it.
        """
        return self._desk.lent()


class HookDesk:
    """The run's side of a `Control`. Hooks run on the first rank, so the others learn here what they want."""

    def __init__(self, ranks: "Ranks", whole_model: WholeModel, can_evaluate: bool) -> None:
        self.ranks = ranks
        self.can_evaluate = can_evaluate
        self.requests: set[Action] = set()
        self._whole_model: WholeModel | None = whole_model
        self._others_wait = False

    @contextlib.contextmanager
    def lent(self) -> Iterator["PreTrainedModel"]:
        """On the first rank, the model. Gathering its shards is a collective, which the others join in `attending`."""
        if not (self._others_wait and self._whole_model):
            raise UserError("a hook can take the model only in after_step and after_evaluation, and once at a time.")
        self._others_wait = False
        self.ranks.gather(_LEND)
        with self._whole_model() as model:
            try:
                yield model
            finally:
                self.ranks.barrier()
                self._others_wait = True

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Wraps an event on all ranks, which afterwards all have the first's `requests`."""
        self._others_wait = True
        try:
            yield
        finally:
            self._others_wait = False
        while True:
            message = self.ranks.gather(self.requests)[0]
            if message != _LEND:
                self.requests = message
                return
            assert self._whole_model is not None
            with self._whole_model():
                self.ranks.barrier()

    def take(self, action: Action) -> bool:
        """Whether it has been asked for since the last call."""
        is_requested = action in self.requests
        self.requests.discard(action)
        return is_requested

    def close(self) -> None:
        """A hook that outlives the run must not keep its model alive."""
        self._whole_model = None
