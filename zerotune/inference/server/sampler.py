"""The sampler of `--sampler_url`. This file has all that the ranks do together, and wires the other parts."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from zerotune import console
from zerotune.data.needs import Sampling
from zerotune.engine.build import LoadedModel, ModelSetup
from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.server import detection, versions
from zerotune.inference.server.background import BackgroundLoop
from zerotune.inference.server.connection import Connection, Unavailable
from zerotune.inference.server.context import check_context
from zerotune.inference.server.policy import ServedPolicy
from zerotune.inference.server.probe import PolicyProbe
from zerotune.inference.server.turns import TurnSampler
from zerotune.inference.server.versions import Series, Version
from zerotune.inference.server.weights import AdapterWriter, ModelWriter

T = TypeVar("T")

_CLOSING_SECONDS = 10


class ServerSampler:
    """Samples from a server, and keeps the trainer's weights on it. All but `generate` is for the main thread."""

    def __init__(
        self,
        url: str,
        loaded: LoadedModel,
        setup: ModelSetup,
        sampling: Sampling,
        stops: StopRule,
        folder: Path,
        trains: bool,
        timeout: float,
        vocabulary: int,
        longest: int,
    ) -> None:
        """All ranks call this. It refuses a server that cannot serve the run.

        The weights for the server go below `folder`. `timeout` is how many seconds the server may stay away.
        `vocabulary` is the number of token ids that the run's models can read, and `longest` the number of tokens in
        the longest prompt with its completion.
        """
        self.loaded = loaded
        self.setup = setup
        self.trains = trains
        self.ranks = loaded.runner.ranks
        self.published = 0
        """How often `publish` has been called."""
        self.kept: list[Version] = []
        """The versions that are on disk."""
        self.writer: AdapterWriter | ModelWriter | None = None
        with self.ranks.together():
            self.connection = Connection(url, timeout)
        self.background = BackgroundLoop()
        try:
            base = self._on_first(lambda: detection.base_model(self.connection))
            with self.ranks.together():
                self.dialect = detection.dialect_of(self.connection, base)
            self.series = Series(folder, self.ranks.on_first(Series.new_name))
            self.policy = ServedPolicy(self.dialect, self.series, is_adapter=loaded.adapter is not None)
            self.turns = TurnSampler(self.policy, sampling, stops, vocabulary)
            self.probe = PolicyProbe(self.turns, setup, trains)
            self._prepare(folder, longest)
        except BaseException:
            self._disconnect()
            raise

    def _on_first(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the first rank. Its result, or its error, reaches all ranks."""
        return self.ranks.on_first(lambda: self.background.run(start()))

    def _retrying_on_first(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return self._on_first(lambda: self.connection.retrying(attempt))

    def _prepare(self, folder: Path, longest: int) -> None:
        self.starting_label = self._retrying_on_first(self.dialect.weights_label)
        with self.ranks.together():
            check_context(self.dialect, self.setup, longest)
            if not self._can_sample_as_served():
                self.writer = self._make_writer()
        self._on_first(self.probe.check_tokenizer)
        self._on_first(lambda: self._clean_up_after_kills(folder))
        console.say(f"Sampling from {self.dialect}, which serves {self.dialect.base.id}")

    @property
    def _has_foreign_weights(self) -> bool:
        """Whether an earlier command has replaced the weights that the server was started with."""
        return (self.starting_label or "").startswith(versions.PREFIX)

    def _serves_this_model(self) -> bool:
        served = self.dialect.base.root or self.dialect.base.id
        return Path(served).resolve() == Path(self.setup.spec.name).resolve() and not self._has_foreign_weights

    def _can_sample_as_served(self) -> bool:
        """A model that is only evaluated need not be sent to a server that has it, or that cannot take it."""
        if self.trains or self.loaded.adapter:
            return False
        return self.starting_label is None or self._serves_this_model()

    def _make_writer(self) -> AdapterWriter | ModelWriter:
        dialect = self.dialect
        if dialect.is_read_only:
            raise UserError(
                f"{dialect} cannot load a new policy, so it serves only `zerotune evaluate` of the whole model that "
                "it was started with. For training, checkpoints and adapters, use vLLM or SGLang."
            )
        if self.loaded.adapter:
            if self._has_foreign_weights:
                raise UserError(
                    f"{dialect} has the weights of an earlier run in place of the adapter's base model. Restart it."
                )
            return AdapterWriter(self.loaded, self.setup, dialect)
        if self.starting_label is None:
            raise UserError(f"{dialect} does not accept new weights. {dialect.for_weight_updates}, or use LoRA.")
        return ModelWriter(self.loaded, self.setup, dialect)

    async def _clean_up_after_kills(self, folder: Path) -> None:
        for series in versions.leftovers(folder, owns_output=self.trains):
            with contextlib.suppress(Unavailable):  # A server that has gone away has lost the adapters anyway.
                await self.policy.unload_all(series)
            if self.starting_label is not None:  # The kill may have come in the middle of an update.
                await self.connection.retrying(self.dialect.resume)
            series.delete()

    async def generate(self, request: TurnRequest) -> Completion:
        """One turn from the latest published weights. It makes no collective, and may overlap `publish`."""
        return await self.background.run_async(self.turns.complete(request))

    def publish(self) -> None:
        """Give the server the trainer's present weights, and check that it has them. All ranks call this."""
        self.published += 1
        if self.writer is None and self.published > 1:  # A checkpoint has replaced the model that is served.
            with self.ranks.together():
                self.writer = self._make_writer()
        if self.writer:
            version = self.series.version(self.published)
            self.ranks.on_first(lambda: self.series.create(version))
            self.kept.append(version)
            self.writer.write(version.folder)
            self._retire(needed=self._switch_to(version))
        elif not self._serves_this_model():
            console.notice(
                f"{self.dialect} cannot be given weights, so the samples come from its {self.dialect.base.id}. The "
                f"check of its log-probs would not tell {self.setup.spec.name} from a light fine-tune of it"
            )
        self.probe.compare(self._on_first(self.probe.sample), self.loaded.runner)

    def _switch_to(self, version: Version) -> set[int]:
        """Returns the numbers of the versions that some rank still needs."""
        self.background.run(self.policy.changing.acquire())
        try:
            self.ranks.barrier()  # From here on, no rank is reloading the previous version after a restart.
            self._on_first(lambda: self.policy.load(version))
            needed = self.background.run(self.policy.switch_to(version))
        finally:
            self.background.loop.call_soon_threadsafe(self.policy.changing.release)
        # Each rank knows only its own requests, and one of them may still be running on an old adapter.
        return set().union(*self.ranks.gather(needed))

    def _retire(self, needed: set[int]) -> None:
        idle = [version for version in self.kept if version.number not in needed]
        self.kept = [version for version in self.kept if version.number in needed]

        async def unload_and_delete() -> None:
            for version in idle:
                await self.policy.unload(version)
                version.delete()  # Not before, since a server may read an adapter again as long as it is loaded.

        self._on_first(unload_and_delete)

    def close(self) -> None:
        """Unload this run's adapters and delete its files. It makes no collective, so it is safe after a failure."""
        if self.background.loop.is_closed():
            return
        self.background.cancel_all()
        if self.ranks.is_first and self.kept:
            if self.policy.is_adapter:
                with contextlib.suppress(Unavailable, UserError, TimeoutError):
                    self.background.run(asyncio.wait_for(self.policy.unload_all(self.series), _CLOSING_SECONDS))
            self.series.delete()
        self._disconnect()

    def _disconnect(self) -> None:
        self.background.cancel_all()
        self.background.run(self.connection.client.aclose())
        self.background.close()
