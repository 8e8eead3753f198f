"""Play the episodes of some prompts on all ranks, with the model that trains or with a server, and have them judged."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import xxhash

from zerotune import console
from zerotune.data.example import Example
from zerotune.data.needs import Sampling
from zerotune.distributed import heartbeat
from zerotune.distributed.meters import Phases
from zerotune.episodes.desk import Desk
from zerotune.episodes.episode import Episode
from zerotune.episodes.player import EpisodeStart, Player
from zerotune.episodes.rounds import Round, Workplaces
from zerotune.episodes.threads import is_about_threads
from zerotune.episodes.turn import Completion, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.decoding import check_prompts
from zerotune.inference.sampler import ModelSampler, TurnEngine
from zerotune.objectives.base import Group, Judge, Played, R

_EPISODES_PER_BLOCK = 2048
"""An evaluation plays this many on a rank at a time. With an environment, it plays as many as a step does."""

Upcoming = Callable[[], Iterator[tuple[int, Sequence[Example]]]]
"""The later steps that sample, each with its prompts."""


class RemoteSampler(Protocol):
    """A sampler in another process."""

    async def generate(self, request: TurnRequest) -> Completion:
        """Sample a turn. Many calls run at once, on the episodes' thread."""

    def publish(self) -> None:
        """Give it the trainer's present weights. It is a collective."""

    def close(self) -> None:
        """The run has ended."""


def _starts(examples: Sequence[Example], count: int, step: int, seed: int) -> list[list[EpisodeStart]]:
    """An episode's seed comes from the run's seed, the step, the prompt and the episode's index."""
    groups = []
    drawn: Counter[int] = Counter()
    for example in examples:
        digest = example.digest
        first = drawn[digest]  # A step may hold the same prompt twice.
        drawn[digest] += count
        prompt = example.sequences[0].input_ids.tolist()
        group = []
        for index in range(first, first + count):
            episode_seed = xxhash.xxh3_64_intdigest(f"{step} {digest} {index}".encode(), seed)
            group.append(EpisodeStart(example, prompt, episode_seed))
        groups.append(group)
    return groups


class Playground:
    """Divides episodes among the ranks, samples their turns, and gathers them. All ranks make the same calls."""

    def __init__(
        self,
        sampler: ModelSampler,
        sampling: Sampling,
        player: Player,
        workplaces: Workplaces | None,
        seed: int,
        prompts_per_step: int,
    ) -> None:
        self.sampler = sampler
        self.ranks = sampler.runner.ranks
        self.sampling = sampling
        self.player = player
        self.workplaces = workplaces
        self.seed = seed
        self.prompts_per_step = prompts_per_step
        self.remote: RemoteSampler | None = None
        self.max_staleness = 0
        self._published: int | None = None
        """The number of updates that the server's weights have had."""
        self._ahead: dict[int, tuple[Round, int]] = {}
        """By step, the episodes that were begun early, with the `_published` of that time."""

    @property
    def _has_environment(self) -> bool:
        return bool(self.workplaces and self.workplaces.toolbox.environments)

    async def _from_the_server(self, request: TurnRequest) -> Completion:
        assert self.remote is not None
        completion = await self.remote.generate(request)
        heartbeat.note_progress()
        return completion

    def _begin(self, groups: Sequence[Sequence[EpisodeStart]]) -> Round:
        """A group stays on one rank, which then computes its prompt once, if the groups divide evenly."""
        starts = list(itertools.chain.from_iterable(groups))
        keys = self.ranks.own_share(len(starts))
        # The rank that judges a group must also have its environments.
        if self._has_environment or len(groups) % self.ranks.count == 0:
            own_groups = self.ranks.own_share(len(groups))
            keys = range(own_groups.start * len(groups[0]), own_groups.stop * len(groups[0]))
        remote = self._from_the_server if self.remote else None
        return Round({key: starts[key] for key in keys}, self.player, self.workplaces, remote)

    def _serve(self, desk: Desk, engine: TurnEngine | None) -> None:
        """Sample the turns that are asked for, until all episodes have ended."""
        if engine is None:
            while desk.is_open:
                desk.collect(is_idle=True)
            return
        ended: list[tuple[int, Completion]] = []
        while self.sampler.any_rank(desk.is_open):
            for key, request in desk.collect(is_idle=not ended and not engine.has_work):
                engine.submit(key, request)
            # These episodes parse their turns and call their tools while the engine works on the others.
            desk.hand_out(ended)
            if engine.has_work:
                heartbeat.note_progress()
            ended = engine.advance()

    def _finish(self, round: Round, count: int, engine: TurnEngine | None, phase: Phases) -> list[list[Episode]]:
        # Restore the working directory afterwards: a tool may change it, and the run's paths are relative.
        with phase("sample"), contextlib.chdir("."):
            self._serve(round.desk, engine)
            # If an environment fails on one rank, all raise its error, so that none waits in the gather.
            with self.ranks.together():
                own = round.episodes()
            episodes = self.ranks.gather_by_index(own)
        return [episodes[start : start + count] for start in range(0, len(episodes), count)]

    def _judged(self, round: Round, groups: list[list[Episode]], judge: Judge[R], phase: Phases) -> list[R]:
        """Reward functions can be slow, so each rank judges some of the groups, and all ranks gather the results."""
        own = []
        for index in self.ranks.own_share(len(groups)):
            count = len(groups[index])
            keys = range(index * count, (index + 1) * count)
            own.append(Group(groups[index], [round.environment(key) for key in keys]))
        verdicts = []
        with phase("score"), self.ranks.together():
            if own:
                verdicts.append(judge(own))
        return sum(self.ranks.gather(verdicts), [])

    def _publish(self, updates: int) -> None:
        assert self.remote is not None
        if self._published != updates:
            self.remote.publish()
            self._published = updates

    def _in_blocks(self, groups: list[list[EpisodeStart]], updates: int, judge: Judge[R], phase: Phases) -> Played[R]:
        count = len(groups[0])
        size = max(self.prompts_per_step, _EPISODES_PER_BLOCK // count * self.ranks.count)
        if self._has_environment:
            size = self.prompts_per_step
        played: Played[R] = Played([], [])
        with contextlib.ExitStack() as stack:
            engine = None
            with phase("sample"):
                if self.remote:
                    self._publish(updates)
                else:
                    engine = stack.enter_context(self.sampler.engine(self.sampling))
            for start in range(0, len(groups), size):
                with contextlib.closing(self._begin(groups[start : start + size])) as round:
                    episodes = self._finish(round, count, engine, phase)
                    played.groups.extend(episodes)
                    played.verdicts.extend(self._judged(round, episodes, judge, phase))
        return played

    def _overlapped(
        self,
        groups: list[list[EpisodeStart]],
        step: int,
        updates: int,
        upcoming: Upcoming,
        judge: Judge[R],
        phase: Phases,
    ) -> Played[R]:
        """Take this step's episodes, and begin those of the next steps, which the server samples during training."""
        count = len(groups[0])
        if step not in self._ahead:
            with phase("sample"):
                self._publish(updates)
            self._ahead[step] = (self._begin(groups), updates)
        round, begun_at = self._ahead.pop(step)
        with contextlib.closing(round):
            episodes = self._finish(round, count, None, phase)
            with phase("sample"):
                for later, examples in itertools.islice(upcoming(), self.max_staleness):
                    if later not in self._ahead:
                        self._publish(updates)
                        self._ahead[later] = (self._begin(_starts(examples, count, later, self.seed)), updates)
            return Played(episodes, self._judged(round, episodes, judge, phase), staleness=updates - begun_at)

    def _cancel_ahead(self) -> None:
        while self._ahead:
            round, _ = self._ahead.popitem()[1]
            round.close()

    def play(
        self,
        examples: Sequence[Example],
        count: int,
        step: int,
        updates: int,
        upcoming: Upcoming,
        judge: Judge[R],
        phase: Phases,
    ) -> Played[R]:
        """So many episodes of each prompt, from weights that have had so many `updates`. Step 0 is an evaluation."""
        groups = _starts(examples, count, step, self.seed)
        check_prompts(self.sampler.runner.model.model, [group[0].prompt_ids for group in groups])

        def attempt() -> Played[R]:
            if step and self.max_staleness:
                return self._overlapped(groups, step, updates, upcoming, judge, phase)
            return self._in_blocks(groups, updates, judge, phase)

        try:
            return attempt()
        except UserError as error:
            workplaces = self.workplaces
            if not (workplaces and workplaces.is_concurrent and error.on_all_ranks and is_about_threads(error)):
                raise
            console.notice(
                "the tools cannot run on threads of their own, so the episodes begin again, and blocking calls run "
                f"one at a time and without a timeout (--concurrent_tools false). The cause: {error}"
            )
            self._cancel_ahead()
            workplaces.clear()
            workplaces.is_concurrent = False
            return attempt()

    def close(self) -> None:
        """End the episodes that were begun for steps that will not come."""
        self._cancel_ahead()
        if self.workplaces:
            self.workplaces.clear()
        if self.remote:
            self.remote.close()
            self.remote = None
