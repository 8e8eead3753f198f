"""Every change that zerotune makes to another library. What outlives a model is undone when the run ends."""

import contextlib
import csv
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl

from zerotune.distributed import flat_gradients

_undo = contextlib.ExitStack()


@contextlib.contextmanager
def undone_on_exit() -> Iterator[None]:
    """Wraps a run. Besides the patches below, it restores the process-wide settings that a run changes."""
    with _undo:
        _replace(nn.functional, "linear", nn.functional.linear)  # ZeRO-3 would leave its own in its place.
        _undo.callback(csv.field_size_limit, csv.field_size_limit())
        _undo.callback(torch.set_num_threads, torch.get_num_threads())
        _undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        _undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        _undo.callback(activate_flash_attention, current_flash_attention_impl())
        yield


def activate_flash_attention(implementation: str | None) -> None:
    """Make PyTorch's flash attention operators run "FA3" or "FA4", or with None its own FlashAttention-2."""
    if current_flash_attention_impl() == implementation:
        return
    if implementation is None:
        restore_flash_attention_impl()
    else:
        activate_flash_attention_impl(implementation)


def _replace(owner: object, name: str, replacement: object) -> None:
    _undo.enter_context(mock.patch.object(owner, name, replacement))


@contextlib.contextmanager
def without_shared_memory_op() -> Iterator[None]:
    """Wraps DeepSpeed's start-up on a CPU, which would otherwise compile an op for collectives in shared memory.

    That takes minutes and a C++ compiler, and a killed build leaves a lock behind.
    """
    import deepspeed

    # Reading the attribute would make DeepSpeed probe every op first, so it is set through the module's dictionary.
    with mock.patch.dict(vars(deepspeed.ops), __compatible_ops__={"deepspeed_shm_comm": False}):
        yield


def forget_deepspeeds_groups() -> None:
    """DeepSpeed keeps its back end and its copy of the default group, also after that group has been destroyed."""
    from deepspeed.comm import comm
    from deepspeed.utils import groups

    comm.cdb = None
    groups._WORLD_GROUP = None


def without_memory_reports() -> contextlib.AbstractContextManager[object]:
    """DeepSpeed's bf16 optimizer prints the memory in use as it starts, whatever the log level."""
    return mock.patch("deepspeed.runtime.bf16_optimizer.see_memory_usage")


def use_collectives(all_gather: Callable[..., object], reduce_scatter: Callable[..., object]) -> None:
    """Replace the two collectives with which ZeRO moves weights and gradients."""
    from deepspeed.comm import comm

    _replace(comm.cdb, "all_gather_function", all_gather)
    _replace(comm.cdb, "reduce_scatter_function", reduce_scatter)


def wrap_cpu_matmul(wrapper: Callable[..., torch.Tensor]) -> None:
    """Make every `mm` on a CPU, in both passes, call `wrapper` with PyTorch's own kernel as the first argument."""
    own = torch.library.get_kernel("aten::mm", "CPU")

    def kernel(keys: torch.DispatchKeySet, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return wrapper(functools.partial(own.call_boxed, keys), left, right)

    library = _undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel has been overridden.
        library.impl("mm", kernel, "CPU", with_keyset=True)


def use_flat_gradients(zero: Any) -> None:
    """Give one of DeepSpeed's bf16 optimizers the functions in `flat_gradients`."""
    zero.update_hp_grads = functools.partial(flat_gradients.accumulate, zero)
    zero.get_grads_for_norm = functools.partial(flat_gradients.for_norm, zero)


def allow_fp16_on_cpu() -> None:
    """DeepSpeed asks for a CPU with fp16 instructions, but PyTorch's kernels run without them."""
    from deepspeed.accelerator import get_accelerator

    _replace(get_accelerator(), "is_fp16_supported", lambda: True)


class _Wrapped(functools.partial[object]):
    """A wrapper, with the library's own function as its last fixed argument."""


def own_function(modeling: ModuleType, name: str) -> Callable[..., Any]:
    """A function of one of transformers' modeling files, without zerotune's wrapper."""
    function = getattr(modeling, name)
    return function.args[-1] if isinstance(function, _Wrapped) else function


def wrap_function(modeling: ModuleType, name: str, wrapper: Callable[..., object]) -> None:
    """If one of transformers' modeling files has this function, call `wrapper` with it as the first argument.

    The wrapper takes the place of any earlier one.
    """
    if hasattr(modeling, name):
        _replace(modeling, name, _Wrapped(wrapper, own_function(modeling, name)))


def function_wrapped(
    modeling: ModuleType, name: str, wrapper: Callable[..., object]
) -> contextlib.AbstractContextManager[object]:
    """`wrap_function` for the length of a block."""
    if not hasattr(modeling, name):
        return contextlib.nullcontext()
    return mock.patch.object(modeling, name, _Wrapped(wrapper, own_function(modeling, name)))


def once_built(kind: type[nn.Module], edit: Callable[[Any], None]) -> contextlib.AbstractContextManager[object]:
    """Wraps `from_pretrained`, to edit a model of this class after it is built and before its weights load."""
    own = kind.post_init  # type: ignore[attr-defined]

    def post_init(model: nn.Module) -> None:
        edit(model)
        own(model)

    return mock.patch.object(kind, "post_init", post_init)


@contextlib.contextmanager
def adapter_loading(
    while_wrapping: Callable[[nn.Module], contextlib.AbstractContextManager[object]],
    receive: Callable[[dict[str, torch.Tensor]], None],
) -> Iterator[None]:
    """Wraps `PeftModel.from_pretrained`, which then wraps each module within the given context.

    It loads no tensor. `receive` gets them all, once peft has given them the names that they have in the model.
    """
    from peft import LoraModel, PeftModel

    own = LoraModel._create_and_replace

    def wrap(tuner: Any, config: Any, adapter: str, target: nn.Module, *args: Any, **kwargs: Any) -> None:
        with while_wrapping(target):
            own(tuner, config, adapter, target, *args, **kwargs)

    def load_state_dict(_: object, weights: dict[str, torch.Tensor], **__: object) -> object:
        receive(weights)
        return nn.modules.module._IncompatibleKeys([], [])

    with (
        mock.patch.object(LoraModel, "_create_and_replace", wrap),
        mock.patch.object(PeftModel, "load_state_dict", load_state_dict),
    ):
        yield


def use_in_dora(dequantize: Callable[[nn.Module], torch.Tensor]) -> None:
    """On a CPU, peft's own function puts a new parameter in the place of a 4-bit one, unknown to ZeRO-3."""
    from peft.tuners.lora import dora

    _replace(dora, "dequantize_module_weight", dequantize)


def one_tensor_at_a_time() -> contextlib.AbstractContextManager[object]:
    """Wraps `from_pretrained`, whose threads would read all tensors ahead of their being sharded."""
    return mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")


def without_allocator_warmup() -> contextlib.AbstractContextManager[object]:
    """Wraps `from_pretrained`, which would allocate room for the whole model on the GPU before it reads a weight."""
    return mock.patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)


@contextlib.contextmanager
def marked_as_in_forward(model: nn.Module) -> Iterator[None]:
    """ZeRO-3 gathers a weight that is read outside its own module's forward only while the module has this mark."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(mock.patch.object(module._parameters, "_in_forward", True))
        yield


@contextlib.contextmanager
def without_deepspeeds_hooks(model: nn.Module) -> Iterator[None]:
    """They would release each layer's weights after its pass, and make every rank wait for the others."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for hooks in filter(None, (module._forward_pre_hooks, module._forward_hooks)):
                kept = {
                    key: hook
                    for key, hook in hooks.items()
                    if not getattr(hook, "__module__", "").startswith("deepspeed")
                }
                stack.enter_context(mock.patch.dict(hooks, kept, clear=True))
        yield


def linear_replaced(function: Callable[..., object]) -> contextlib.AbstractContextManager[object]:
    """ZeRO-3 has put its own function in the place of `F.linear`, for the sake of the backward pass."""
    return mock.patch.object(nn.functional, "linear", function)


def generation_config_replaced(model: nn.Module, config: object) -> contextlib.AbstractContextManager[object]:
    """`generate` would fill every setting that it is not given from the model's own generation config."""
    return mock.patch.object(model, "generation_config", config)


def state_dict_replaced(
    model: nn.Module, weights: dict[str, torch.Tensor]
) -> contextlib.AbstractContextManager[object]:
    """For a quantized model, `save_pretrained` ignores the state dict that it is given."""
    return mock.patch.object(model, "state_dict", lambda: weights)


def only_parameter(
    optimizer: torch.optim.Optimizer, parameter: torch.Tensor
) -> contextlib.AbstractContextManager[object]:
    """bitsandbytes looks a parameter up in the optimizer's first group, whose list ZeRO-3 keeps empty between steps."""
    return mock.patch.dict(optimizer.param_groups[0], params=[parameter])


class _Forward(functools.partial[object]):
    """A forward that zerotune has given to a module."""


def replace_forward(module: nn.Module, function: Callable[..., object], *first_arguments: object) -> None:
    """Change one module of a model that zerotune has loaded. Its class is untouched, so there is nothing to undo."""
    if isinstance(vars(module).get("forward"), _Forward):
        raise RuntimeError(f"replacing the forward of {type(module).__name__} would discard an earlier change to it")
    module.forward = _Forward(function, *first_arguments)


def wrap_forward(module: nn.Module, wrapper: Callable[..., object], *first_arguments: object) -> None:
    """Make the module call `wrapper(*first_arguments, forward, ...)`, with the forward that it has now."""
    module.forward = _Forward(wrapper, *first_arguments, module.forward)


def forward_wrapped(module: nn.Module, wrapper: Callable[..., object]) -> contextlib.AbstractContextManager[object]:
    """`wrap_forward` for the length of a block."""
    return mock.patch.object(module, "forward", _Forward(wrapper, module.forward))


@contextlib.contextmanager
def values_replaced(parameter: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
    """In this block the parameter has other values. ZeRO-3 keeps a parameter's shard elsewhere, and does not notice."""
    own = parameter.data
    parameter.data = values
    try:
        yield
    finally:
        parameter.data = own
