"""The episodes that one rank plays together, and the instances of environments that they take turns with."""

import asyncio
import functools
import json
from collections import defaultdict
from collections.abc import Mapping

from zerotune.episodes import threads
from zerotune.episodes.desk import Desk
from zerotune.episodes.environment import Workplace
from zerotune.episodes.episode import Episode
from zerotune.episodes.player import Channel, EpisodeStart, Player
from zerotune.episodes.turn import Generate
from zerotune.toolbox import Toolbox


class Workplaces:
    """An instance is made when all others are in use, and is then reset for one episode after another."""

    def __init__(self, toolbox: Toolbox, timeout: float, is_concurrent: bool) -> None:
        self.toolbox = toolbox
        self.timeout = timeout
        self.is_concurrent = is_concurrent
        self._idle: dict[int, list[Workplace]] = defaultdict(list)

    def take(self, start: EpisodeStart, desk: Desk) -> Workplace:
        """One for this episode."""
        kind = self.toolbox.environment_of(json.loads(start.example.record)["columns"])
        idle = self._idle[id(kind)]
        workplace = idle.pop(0) if idle else Workplace(self.toolbox, kind, self.timeout)
        workplace.on_main_thread = None if self.is_concurrent else desk.submit
        return workplace

    def give_back(self, workplace: Workplace) -> None:
        """Its episode has been scored."""
        if workplace.kind is None or workplace.is_spoiled:
            workplace.worker.retire()
        else:
            self._idle[id(workplace.kind)].append(workplace)

    def clear(self) -> None:
        """Drop the idle instances, and end their threads."""
        for idle in self._idle.values():
            while idle:
                idle.pop().worker.retire()


class Round:
    """Episodes that begin as this is made. The main thread must serve their `desk` until it closes."""

    def __init__(
        self,
        starts: Mapping[int, EpisodeStart],
        player: Player,
        workplaces: Workplaces | None,
        remote: Generate | None = None,
    ) -> None:
        """With a `remote` sampler, the episodes need the desk only for calls that must run on the main thread."""
        self.desk = Desk(starts)
        self._player = player
        self._remote = remote
        self._pool = workplaces
        self._workplaces: dict[int, Workplace] = {}
        if workplaces:
            self._workplaces = {key: workplaces.take(start, self.desk) for key, start in starts.items()}
        self._outcome = threads.start(self._play_all(starts))

    async def _play(self, key: int, start: EpisodeStart) -> Episode:
        generate = self._remote or functools.partial(self.desk.generate, key)
        channel = Channel(generate, functools.partial(self.desk.outside, key))
        episode = await self._player.play(start, self._workplaces.get(key), channel)
        self.desk.finish(key)
        return episode

    async def _play_all(self, starts: Mapping[int, EpisodeStart]) -> dict[int, Episode]:
        tasks = [asyncio.create_task(self._play(key, start)) for key, start in starts.items()]
        try:
            return dict(zip(starts, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:  # If one has failed, the others need not finish.
                task.cancel()
            self.desk.close()

    def episodes(self) -> dict[int, Episode]:
        """By their keys. It raises the error of the first that has failed."""
        return self._outcome.result()

    def environment(self, key: int) -> object:
        """The instance that has served this episode, if any has."""
        workplace = self._workplaces.get(key)
        return workplace.instance if workplace else None

    def close(self) -> None:
        """End any episode that is still running, and free the instances for others."""
        has_finished = self._outcome.done() and not self._outcome.cancelled() and not self._outcome.exception()
        self._outcome.cancel()
        for workplace in self._workplaces.values():
            assert self._pool is not None
            workplace.is_spoiled |= not has_finished
            self._pool.give_back(workplace)
        self._workplaces = {}
