"""The DeepSpeed engine, behind the few operations that zerotune needs of it."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from zerotune.distributed import compatibility, flat_gradients, parameters, patches
from zerotune.errors import UserError, first_line
from zerotune.formats import Json

_OF_STAGE_3 = ("fp32_partitioned_groups_flat", "fp16_groups", "parameter_offload")
_OF_SHARDED_PARAMETERS = ("ds_id", "ds_shape", "ds_tensor", "partition_numel", "ds_active_sub_modules")
_HELD = -1
"""In place of a module's id, it marks a parameter as in use, so that ZeRO-3 does not release it."""


class ZeroEngine:
    """Shards a module, and trains it if it is given an optimizer."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer | None, config: Json) -> None:
        import deepspeed

        self.module = module
        with patches.without_memory_reports():
            self._engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        self.zero = self._engine.optimizer
        """DeepSpeed's wrapper around the optimizer. Only this folder may use it."""
        self.stage: int = self._engine.zero_optimization_stage()
        self.uses_fp16: bool = self._engine.fp16_enabled()
        self._has_expert_parallel = bool(config.get("expert_parallel", {}).get("enabled"))
        self._check_internals(trains=optimizer is not None)
        self._trace_lacks_backward = False
        trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
        if hasattr(self.zero, "bf16_groups") and trained <= flat_gradients.LARGEST:
            compatibility.require(self.zero, flat_gradients.ATTRIBUTES)
            patches.use_flat_gradients(self.zero)

    def _check_internals(self, trains: bool) -> None:
        if self.stage == 3:
            compatibility.require(next(self.module.parameters()), _OF_SHARDED_PARAMETERS)
            compatibility.require(self.module, ["_parameters._in_forward"])
        if not trains:
            return
        compatibility.require(self.zero, ["optimizer.param_groups"])
        if self.uses_fp16:
            compatibility.require(self.zero, ["loss_scaler.cur_scale"])
        if self.stage == 3:
            compatibility.require(self.zero, _OF_STAGE_3)
        else:
            trained = next(tensor for tensor in self.module.parameters() if tensor.requires_grad)
            compatibility.require(trained, ["_hp_mapping"])

    def __call__(self, **inputs: object) -> Any:
        """The module's forward pass.

        ZeRO-3 prefetches by a trace of the first pass that it sees, and drops the trace when a pass is longer. If each
        step began with a pass without gradients, no training pass would ever be traced. So such a trace is dropped
        here, just before a training pass, which is then recorded. Later passes without gradients follow its first half.
        """
        if self.stage != 3:
            return self._engine(**inputs)
        coordinator = self._coordinator()
        if torch.is_grad_enabled() and self._trace_lacks_backward and not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        outputs = self._engine(**inputs)
        if coordinator.is_record_trace():
            self._trace_lacks_backward = not torch.is_grad_enabled()
        return outputs

    def _coordinator(self) -> Any:
        return getattr(self.zero, "parameter_offload", self.zero).get_param_coordinator()

    def backward(self, loss: Tensor) -> None:
        """Accumulate gradients. The step's gradient is the sum over all calls on all ranks."""
        # DeepSpeed averages the gradients over the ranks, and the factor turns that into a sum.
        self._engine.backward(loss * self._engine.world_size, scale_wrt_gas=False)

    def step(self, learning_rate: float) -> None:
        """Clip the accumulated gradient, update the weights, and clear the gradient."""
        for group in self.zero.optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()

    def grad_norm(self) -> float | None:
        """The last step's gradient norm before clipping, or None if DeepSpeed skipped the step after an overflow."""
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    @contextlib.contextmanager
    def allowing_direct_calls(self, model: nn.Module) -> Iterator[None]:
        """Let a submodule be called without going through the engine, as `generate` calls the model.

        ZeRO-3's prefetcher must be told when each forward pass begins. And peft reads the embeddings of added tokens
        outside their own module's forward.
        """
        if self.stage != 3:
            yield
            return
        coordinator = self._coordinator()
        self._trace_lacks_backward = True
        with (
            model.register_forward_pre_hook(lambda *_: coordinator.reset_step(), prepend=True),
            patches.marked_as_in_forward(model),
        ):
            yield

    def communicates_in_forward(self, is_whole: bool) -> bool:
        """Whether all ranks must make the same number of passes, within `whole` or outside it."""
        return self._engine.world_size > 1 and (self._has_expert_parallel or (self.stage == 3 and not is_whole))

    def finish_prefetching(self) -> None:
        """Call this before gathering parameters. A prefetch that is still in flight would be taken for a gather."""
        if self.stage == 3:
            getattr(self.zero, "parameter_offload", self.zero).partition_all_parameters()

    @contextlib.contextmanager
    def _gathered(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        self.finish_prefetching()
        with parameters.gathered(tensors):
            yield

    @contextlib.contextmanager
    def whole(self, model: nn.Module) -> Iterator[None]:
        """Gather all of a submodule's weights once. In this block it runs without ZeRO-3, and without gradients."""
        with self._gathered(model.parameters()), patches.without_deepspeeds_hooks(model), torch.no_grad():
            yield

    @contextlib.contextmanager
    def with_values(self, values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """In this block, passes without gradients see these whole values in place of the parameters' own."""
        with self._gathered(values):
            own = {parameter: parameter.data for parameter in values}
            marks: list[set[int]] = [getattr(parameter, "ds_active_sub_modules", set()) for parameter in values]
            try:
                for (parameter, value), users in zip(values.items(), marks, strict=True):
                    parameter.data = value
                    users.add(_HELD)
                yield
            finally:
                for (parameter, value), users in zip(own.items(), marks, strict=True):
                    parameter.data = value
                    users.clear()

    def release_gathered(self) -> None:
        """Drop the whole copies of parameters, before their shards are overwritten.

        It is for an engine that does not train.
        """
        self.zero.partition_all_parameters()

    def destroy(self) -> None:
        """Remove DeepSpeed's hooks and drop its buffers. The engine cannot be used afterwards."""
        self._engine.destroy()
        self._engine = self.zero = None


def check_config(config: Json, file: str) -> None:
    """Have DeepSpeed validate its config now, and not after the weights have loaded."""
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        problems = (
            f"{file}: DeepSpeed refuses the key {'.'.join(map(str, detail['loc']))}: {detail['msg']}."
            for detail in error.errors()
        )
        raise UserError("\n".join(problems)) from None
    except Exception as error:
        raise UserError(f"{file}: DeepSpeed refuses it: {first_line(error)}") from None


def scheduler_as_function(name: str, peak: float, arguments: Json) -> Callable[[int], float]:
    """One of DeepSpeed's schedulers, as a function from the step, counted from 1, to its learning rate."""
    from deepspeed.runtime import lr_schedules

    scheduler = getattr(lr_schedules, name)(torch.optim.SGD([torch.zeros(1)], lr=peak), **arguments)

    def learning_rate(step: int) -> float:
        scheduler.step(step - 2)  # DeepSpeed counts from -1, and advances after each step.
        return float(scheduler.get_last_lr()[0])

    return learning_rate
