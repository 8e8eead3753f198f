"""The internals of DeepSpeed that zerotune relies on. If a release has moved one, a run fails at its start."""

import importlib.metadata
import operator
import pkgutil
from collections.abc import Iterable

from zerotune.errors import ZerotuneError

_ZERO = "deepspeed.runtime.zero"
_METHODS = {
    "deepspeed.runtime.engine:DeepSpeedEngine": ("get_global_grad_norm", "was_step_applied", "destroy"),
    f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3": (
        "_reassign_or_swap_out_partitioned_parameters",
        "checkpoint_event_prologue",
        "checkpoint_event_epilogue",
    ),
    f"{_ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer": ("update_lp_params",),
    f"{_ZERO}.parameter_offload:DeepSpeedZeRoOffload": ("get_param_coordinator", "partition_all_parameters"),
    f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator": (
        "reset_step",
        "is_record_trace",
        "is_invalid_trace",
        "_invalidate_trace",
    ),
    "deepspeed.comm.comm:cdb": ("all_gather_function", "reduce_scatter_function"),
}


def _refuse(missing: str) -> ZerotuneError:
    return ZerotuneError(
        f"DeepSpeed {importlib.metadata.version('deepspeed')} has no {missing}, which zerotune needs to train, save or "
        "resume. Upgrade zerotune, or install the version of DeepSpeed that its constraints.txt names."
    )


def require(owner: object, names: Iterable[str]) -> None:
    """Check attributes that exist only on instances, such as the optimizer's buffers. A name may have dots."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise _refuse(f"{type(owner).__name__}.{name}") from None


def check_classes() -> None:
    """Check all that can be checked before a model is loaded. DeepSpeed's communication must have been started."""
    for owner, names in _METHODS.items():
        for name in names:
            try:
                pkgutil.resolve_name(f"{owner}.{name}")
            except (ImportError, AttributeError):
                raise _refuse(f"{owner.replace(':', '.')}.{name}") from None
