"""Keep a version of the policy on the server, and never return tokens that other weights have sampled."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from filelock import Timeout

from zerotune import console
from zerotune.errors import UserError
from zerotune.inference.server.dialect import Dialect, PolicyLost, Query, ServerReply, served_models
from zerotune.inference.server.versions import Series, Version

_LOCK_POLL_SECONDS = 0.1


class ServedPolicy:
    """One rank's view of the server. It makes no collectives, and all its methods run on one event loop."""

    def __init__(self, dialect: Dialect, series: Series, is_adapter: bool) -> None:
        self.dialect = dialect
        self.series = series
        self.is_adapter = is_adapter
        self.current: Version | None = None
        """None while the model that the server was started with is the policy."""
        self.in_flight: Counter[Version | None] = Counter()
        self.changing = asyncio.Lock()
        """Every rank holds it during an update, so that no rank can reload an older version over the new one."""
        self.changes = 0
        """How often this rank has made sure that the server has the current version."""

    async def sample(self, query: Query) -> ServerReply:
        """Tokens from the current version or a later one, however often the server restarts meanwhile."""
        return await self.dialect.connection.retrying(lambda: self._sample_or_reload(query))

    async def _sample_or_reload(self, query: Query) -> ServerReply:
        changes = self.changes
        try:
            return await self._sample_once(query)
        except PolicyLost:
            async with self.changing:
                if self.changes == changes:  # Otherwise another request has noticed first.
                    await self._reload()
                    self.changes += 1
        return await self._sample_once(query)

    async def _sample_once(self, query: Query) -> ServerReply:
        version = self.current
        if version is None:
            return await self.dialect.sample(query, None)
        self.in_flight[version] += 1
        try:
            reply = await self.dialect.sample(query, version.name if self.is_adapter else None)
        finally:
            self.in_flight[version] -= 1
        if not self.is_adapter:
            self._check_labels(reply.labels, version)
        return reply

    def _check_labels(self, labels: Sequence[str], oldest: Version) -> None:
        """A restarted server samples from its starting weights without complaint. Only their label shows it."""
        if not labels:
            raise UserError(
                f"{self.dialect} does not report which weights sampled a completion, so a restart would go "
                "unnoticed. Upgrade it to the version in docs/servers.md, or train with LoRA."
            )
        for label in labels:
            number = self.series.number_of(label)
            if number is None or number < oldest.number:
                raise PolicyLost(f"it sampled from the weights '{label}', and not from {oldest.name}")

    async def _has(self, version: Version) -> bool:
        if self.is_adapter:
            return version.name in await self._adapters()
        return await self.dialect.weights_label() == version.name

    async def _adapters(self) -> list[str]:
        return [model.id for model in await served_models(self.dialect.connection)]

    @contextlib.asynccontextmanager
    async def _one_rank_at_a_time(self) -> AsyncIterator[None]:
        """This only saves time, since all ranks would load the same version. So it is no error if locks fail."""
        lock = self.series.reload_lock()
        while True:
            try:
                lock.acquire()
            except Timeout:
                await asyncio.sleep(_LOCK_POLL_SECONDS)
                continue
            except OSError:
                pass
            break
        try:
            yield
        finally:
            lock.release()

    async def _reload(self) -> None:
        assert self.current is not None
        async with self._one_rank_at_a_time():
            if not await self._has(self.current):
                await self._load_once(self.current)
        console.notice(f"{self.dialect} had lost the policy, as after a restart, and has been given it again")

    async def _load_once(self, version: Version) -> None:
        if self.is_adapter:
            await self.dialect.load_adapter(version.name, version.folder)
        else:
            await self.dialect.load_weights(version.name, version.folder)

    async def load(self, version: Version) -> None:
        """Give the server a new version. One rank calls this, while all hold `changing`."""
        # The whole update is repeated, because a restart in its middle would put the new label on the old weights.
        await self.dialect.connection.retrying(lambda: self._load_once(version))

    async def switch_to(self, version: Version) -> set[int]:
        """Make the version the current one. Returns the numbers of the versions that this rank still needs."""
        self.current = version
        self.changes += 1
        needed = {version.number}
        if self.is_adapter:  # A request keeps its adapter to its end, but new weights replace the old ones under it.
            needed.update(used.number for used in +self.in_flight if used)
        return needed

    async def unload(self, version: Version) -> None:
        """Free the server of a version that no rank needs any more."""
        if self.is_adapter:
            await self.dialect.connection.retrying(lambda: self.dialect.unload_adapter(version.name))

    async def unload_all(self, series: Series) -> None:
        """Unload every adapter of a series, in one attempt."""
        for name in await self._adapters():
            if series.number_of(name) is not None:
                await self.dialect.unload_adapter(name)
