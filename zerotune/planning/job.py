"""Everything about a run that can be known, and found to be wrong, before any weight loads."""

from dataclasses import dataclass

from zerotune.data.corpus import Corpus
from zerotune.data.order import DataOrder
from zerotune.engine.build import ModelSetup
from zerotune.hardware import Device
from zerotune.objectives.base import Objective
from zerotune.planning.scenario import Scenario
from zerotune.settings import Settings


@dataclass(frozen=True)
class Job:
    """A run that has been checked and planned. `training.resolve` makes it."""

    settings: Settings
    """Every option with its final value, as run.json and checkpoints store it."""
    objective: Objective
    setup: ModelSetup
    corpus: Corpus
    order: DataOrder
    """In a streaming run it goes over the sample, so only its length is the run's."""
    scenario: Scenario

    @property
    def device(self) -> Device:
        return self.scenario.device
