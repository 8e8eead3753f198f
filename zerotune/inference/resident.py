"""The other models of a run that cannot compute their outputs in advance, because it samples or streams."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from zerotune.data.example import Example
from zerotune.distributed import parameters
from zerotune.distributed.ranks import Ranks
from zerotune.engine.build import LoadedModel, ModelSetup, build, release
from zerotune.model.outputs import Output

REFERENCE = "reference model"
REWARD = "reward model"
TEACHER = "teacher model"


class ResidentModels:
    """They stay loaded beside the model that trains. All ranks make the same calls."""

    def __init__(self, setup: ModelSetup, ranks: Ranks, needs_reference: bool) -> None:
        self.setup = setup
        self.ranks = ranks
        self.needs_reference = needs_reference
        self.by_role: dict[str, LoadedModel] = {}
        self.starting_adapter: dict[torch.nn.Parameter, torch.Tensor] = {}

    def reference_to_load(self, named: ModelSetup | None) -> dict[str, tuple[ModelSetup, Output]]:
        """The reference model to load, if any. With LoRA none is needed, since only the adapter differs from it."""
        if self.needs_reference and (named or not self.setup.spec.uses_lora):
            return {REFERENCE: (named or self.setup.for_another_model(), "logps")}
        return {}

    def load(
        self, wanted: Mapping[str, tuple[ModelSetup, Output]], on_loaded: Callable[[str, LoadedModel], None]
    ) -> None:
        """Load the model of each role, for one output."""
        for role, (setup, output) in wanted.items():
            self.by_role[role] = build(setup, self.ranks, (output,))
            on_loaded(role, self.by_role[role])

    def attach(self, trained: LoadedModel) -> None:
        """Take the model that trains, which must still have its starting weights."""
        self.runner = trained.runner
        if self.needs_reference and REFERENCE not in self.by_role and self.setup.spec.uses_lora:
            adapter = [weight for weight in self.runner.model.parameters() if weight.requires_grad]
            # Under ZeRO-3 a rank has only its shard, and the copy must be of the whole weight.
            with parameters.gathered(adapter):
                self.starting_adapter = {weight: weight.detach().clone() for weight in adapter}

    def reference_logps(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The reference model's log-probs of each example's targets."""
        reference = self.by_role.get(REFERENCE)
        if reference:
            results = reference.runner.infer(examples)
        else:  # With its starting adapter, the model that trains is the reference.
            with self.runner.training_engine.with_values(self.starting_adapter):
                results = self.runner.infer(examples)
        return [outputs["logps"] for outputs in results]

    def release(self) -> None:
        """Free the models."""
        while self.by_role:
            release(self.by_role.popitem()[1])
