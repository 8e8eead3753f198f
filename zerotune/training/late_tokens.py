"""Let a streaming run's adapter train the embeddings of untrained tokens that its first rows lack.

ZeRO cannot add to the parameters of a running model. So before the first step that may have such a token, the run
saves, and resumes by itself with a larger adapter.
"""

from typing import Self

from typing_extensions import override

from zerotune import console
from zerotune.checkpoint.saver import Saver
from zerotune.data.stream.feed import Stream
from zerotune.engine.build import LoadedModel
from zerotune.errors import Stopped
from zerotune.hooks.base import Hook, Hooks
from zerotune.hooks.control import Control
from zerotune.model.loading.load import mention_frozen_tokens, token_names
from zerotune.model.lora.adapters import adapts_token_tables
from zerotune.model.structure.untrained import untrained_tokens
from zerotune.planning.job import Job


class NeedsMoreRows(Stopped):
    """The model must be loaded again, with an adapter that trains these rows of its embeddings."""

    on_all_ranks = True

    def __init__(self, rows: set[int], has_saved: bool) -> None:
        super().__init__()
        self.rows = tuple(sorted(rows))
        self.has_saved = has_saved


class OwnHooks(Hooks):
    """The user's hooks, which stay open while the model is loaded again. Enter it around all starts of a run."""

    is_paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_paused:  # The last start has failed before it could train.
            super().close()

    @override
    def before_training(self, control: Control) -> None:
        self.is_paused = False
        super().before_training(control)

    @override
    def close(self) -> None:
        if not self.is_paused:
            super().close()


class LateTokens(Hook):
    """Holds the added tokens of each shuffle buffer against the model. It runs on all ranks."""

    def __init__(self, job: Job, stream: Stream, loaded: LoadedModel) -> None:
        assert loaded.adapter
        self.setup = job.setup
        self.stream = stream
        self.runner = loaded.runner
        self.trained = loaded.adapter.rows.union(job.setup.spec.recorded_rows or ())
        self.checked = job.corpus.used_tokens
        self.saver: Saver | None = None
        """It is set once the run has begun to write into its folder."""

    @override
    def before_step(self, step: int) -> None:
        used = self.stream.used_tokens(step)
        new = used.without(self.checked)
        if not any(new):
            return
        self.checked = self.checked.union(new)
        self.runner.training_engine.finish_prefetching()
        untrained = untrained_tokens(self.runner.model.model, new) - self.trained
        if not untrained:
            return

        spec = self.setup.spec
        if spec.stored_lora or adapts_token_tables(self.runner.model.model):
            mention_frozen_tokens(spec, self.setup.tokenizer, untrained)
            return
        console.notice(
            f"{spec.name} has never trained the tokens {token_names(self.setup.tokenizer, untrained)}, which the "
            f"stream's first rows lack. The model is loaded again, and from step {step} on the adapter trains their "
            "embeddings too"
        )
        if self.saver:
            self.saver.save()
        raise NeedsMoreRows(self.trained | untrained, has_saved=self.saver is not None)
