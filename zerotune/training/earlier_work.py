"""What `zerotune evaluate` has computed for one run, and need not compute again for the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command makes an `EarlierWork` before it imports torch.
    from zerotune.data.prompts import SamplePrompt
    from zerotune.inference.cache import Values
    from zerotune.planning.job import Job
    from zerotune.report.comparability import Yardstick


@dataclass
class EarlierWork:
    """Every rank has its own, with the same content."""

    frozen_outputs: dict[str, Values] = field(default_factory=dict)
    """The results of the reference, reward and teacher passes."""
    _starts: dict[str, object] = field(default_factory=dict)
    """All that decides the metrics of each starting model, by the name of its row."""
    _data: list[object] = field(default_factory=list)

    def is_new_data(self, job: Job) -> bool:
        """Whether the notices about this job's sources have yet to be given."""
        sources = [(part.store.name, part.counts) for part in job.corpus.pool.parts]
        if sources in self._data:
            return False
        self._data.append(sources)
        return True

    def same_start(
        self, name: str, weights: str, job: Job, yardstick: Yardstick, prompts: Sequence[SamplePrompt]
    ) -> str | None:
        """The earlier row that this starting model's would repeat. If there is none, it is recorded as `name`."""
        settings = job.settings
        needs = job.objective.needs
        # An objective that samples, or that makes examples of its own, draws from the seed.
        seed = settings.general.seed if needs.samples or needs.inference_passes else None
        generation = (settings.samples.sample_max_new_tokens, job.corpus.stop_tokens)
        episodes = settings.values["num_generations_eval"]
        start = (weights, yardstick, seed, generation, episodes, [prompt.ids for prompt in prompts])
        for earlier_name, earlier in self._starts.items():
            if earlier == start:
                return earlier_name
        self._starts[name] = start
        return None
