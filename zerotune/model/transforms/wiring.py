"""Watch one forward pass, to learn which of a layer's modules can share a kernel.

A family's own `forward` is never rewritten or assumed. Two operations are fused only if the pass has shown that the
result of the first goes to the second and nowhere else.
"""

import contextlib
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from zerotune.distributed import patches
from zerotune.kernels.elementwise import Activation, NormKind
from zerotune.model.transforms import recognize
from zerotune.model.transforms.linear import linear_modules

ROTARY = "apply_rotary_pos_emb"


@dataclass
class Wiring:
    """What can be fused in one layer."""

    linear_groups: list[list[nn.Module]] = field(default_factory=list)
    """Linear modules that read the same tensor, in the order of their calls. A group may have only one."""
    norms: dict[nn.Module, NormKind] = field(default_factory=dict)
    gated_norms: dict[nn.Module, NormKind] = field(default_factory=dict)
    has_rotary: bool = False
    """Whether the layer applies rotary embeddings, and only in the way that the kernel does."""
    first_norm: nn.Module | None = None
    """The norm of the layer's input."""
    qk_norms: list[nn.Module] = field(default_factory=list)
    """The norms whose output goes only to the rotary embedding."""
    gates: dict[nn.Module, Activation] = field(default_factory=dict)
    """The activations whose output is only multiplied by another tensor."""
    branches: dict[nn.Module, nn.Module | None] = field(default_factory=dict)
    """The modules whose output is only added to the residual stream, each with the norm that then reads the sum."""

    @property
    def has_elementwise(self) -> bool:
        return bool(self.norms or self.gated_norms or self.gates or self.has_rotary)

    def within_modules(self) -> "Wiring":
        """Only what needs no weight outside its own module's forward, which is where ZeRO-3 gathers it."""
        return Wiring(norms=self.norms, gated_norms=self.gated_norms, has_rotary=self.has_rotary)


class _Operation(NamedTuple):
    """A call of a module or of a function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    earlier_uses: int = 0
    """How often a module's output had been used inside the module, before it was returned."""

    @property
    def output(self) -> Any:
        """The result, without the attention weights or router logits that a module may return after it."""
        if type(self.result) is tuple and self.result:
            return self.result[0]
        return self.result

    def has_tensors_like_result(self, count: int) -> bool:
        """Whether it takes this many tensors and nothing else, all with the shape and dtype of its result."""
        if self.kwargs or len(self.args) != count or not isinstance(self.result, Tensor):
            return False
        form = (self.result.shape, self.result.dtype)
        return all(isinstance(value, Tensor) and (value.shape, value.dtype) == form for value in self.args)


class _Trace(TorchFunctionMode):
    """The operations of one layer."""

    def __init__(self) -> None:
        super().__init__()
        self.module_calls: list[_Operation] = []
        self.rotary_calls: list[_Operation] = []
        self.is_in_rotary = False
        # A tensor's id identifies it, because the operations keep every tensor alive.
        self.uses: dict[int, list[_Operation]] = defaultdict(list)

    def _note(self, operation: _Operation) -> None:
        for value in tree_leaves((operation.args, operation.kwargs)):
            if isinstance(value, Tensor):
                self.uses[id(value)].append(operation)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not self.is_in_rotary:
            self._note(_Operation(function, args, kwargs or {}, result))
        return result

    def after_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        call = _Operation(module, args, kwargs, result)
        earlier_uses = len(self.uses[id(call.output)])
        self.module_calls.append(call._replace(earlier_uses=earlier_uses))

    def rotary(self, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        # The whole function counts as one use of its inputs, so the operations inside it are not noted.
        self.is_in_rotary = True
        operation = _Operation(original, args, kwargs, original(*args, **kwargs))
        self.is_in_rotary = False
        self.rotary_calls.append(operation)
        self._note(operation)
        return operation.result

    def only_use(self, producer: _Operation) -> _Operation | None:
        """What is done with an operation's output, if it is just one thing."""
        uses = self.uses[id(producer.output)][producer.earlier_uses :]
        if len(uses) == 1:
            return uses[0]
        return None

    def only_combined(self, producer: _Operation, function: object) -> Tensor | None:
        """The result of `output + other` or `output * other`, if that is all that is done with the output."""
        use = self.only_use(producer)
        if use and use.function is function and use.has_tensors_like_result(2):
            return use.result
        return None

    def only_rotated(self, producer: _Operation) -> bool:
        """Whether the output goes only to the rotary embedding, after at most swapping its tokens and heads."""
        use = self.only_use(producer)
        if use and use.function is Tensor.transpose and use.args[1:] == (1, 2):
            use = self.only_use(use)
        return any(use is call for call in self.rotary_calls)


def _linear_groups(layer: nn.Module, calls: Sequence[_Operation]) -> list[list[nn.Module]]:
    parents = {}
    for parent in layer.modules():
        for child in parent.children():
            parents[child] = parent
    readable = set(linear_modules(layer))
    groups: dict[tuple[int, nn.Module], list[nn.Module]] = defaultdict(list)
    for call in calls:
        is_plain_call = len(call.args) == 1 and not call.kwargs
        if call.function in readable and is_plain_call and call.args[0].dtype == call.result.dtype:
            groups[id(call.args[0]), parents[call.function]].append(call.function)
    return list(groups.values())


def _is_plain_rotary(call: _Operation) -> bool:
    if not recognize.is_plain_rotary(call.function, call.args, call.kwargs):
        return False
    input_dtypes = [tensor.dtype for tensor in call.args[:-2]]
    output_dtypes = [tensor.dtype for tensor in tree_leaves(call.result)]
    # The kernel returns its input's dtype, whereas a family's function may promote it to that of the cosines.
    return output_dtypes == input_dtypes


def _add_single_modules(wiring: Wiring, calls: Sequence[_Operation], trace: _Trace) -> None:
    for call in calls:
        module = call.function
        if call.has_tensors_like_result(2):
            kind = recognize.norm_kind(module, call.result.shape[-1], is_gated=True)
            if kind:
                wiring.gated_norms[module] = kind
        elif call.has_tensors_like_result(1) and call.result.dim() > 1:
            is_multiplied = trace.only_combined(call, Tensor.mul) is not None
            kind = recognize.norm_kind(module, call.result.shape[-1], is_gated=False)
            if kind:
                wiring.norms[module] = kind
            elif is_multiplied:
                activation = recognize.activation(module)
                if activation:
                    wiring.gates[module] = activation


def _wiring(layer: nn.Module, trace: _Trace, layer_input: object) -> Wiring:
    counts = Counter(call.function for call in trace.module_calls)
    # The wiring has one entry for each module, so it cannot describe one that is called twice.
    calls = [call for call in trace.module_calls if counts[call.function] == 1]
    wiring = Wiring(linear_groups=_linear_groups(layer, calls))
    wiring.has_rotary = bool(trace.rotary_calls) and all(map(_is_plain_rotary, trace.rotary_calls))
    _add_single_modules(wiring, calls, trace)

    norm_calls = [call for call in calls if call.function in wiring.norms and call.function is not layer]
    norm_of: dict[int, nn.Module] = {}  # The first norm that reads each tensor, by the tensor's id.
    for call in norm_calls:
        norm_of.setdefault(id(call.args[0]), call.function)
    wiring.first_norm = norm_of.get(id(layer_input))
    if wiring.has_rotary:
        wiring.qk_norms = [call.function for call in norm_calls if trace.only_rotated(call)]

    children = set(layer.children()) - set(linear_modules(layer))
    for call in calls:
        total = trace.only_combined(call, Tensor.add)
        if call.function in children and total is not None:
            next_norm = norm_of.get(id(total))
            if next_norm is not None or call.function in wiring.norms:  # Otherwise there is only the addition.
                wiring.branches[call.function] = next_norm
    return wiring


def modeling_file(layer: nn.Module) -> ModuleType:
    """The file of transformers that defines the layer, where its attention looks the rotary function up by name."""
    return sys.modules[type(layer).__module__]


def _traced(
    layer: nn.Module, wirings: dict[nn.Module, Wiring], forward: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    trace = _Trace()
    layer_input = None
    version = None
    if args and isinstance(args[0], Tensor):
        layer_input = args[0]
        version = layer_input._version
    with contextlib.ExitStack() as stack:
        for module in layer.modules():
            if module is not layer:
                stack.enter_context(module.register_forward_hook(trace.after_module, with_kwargs=True))
        stack.enter_context(patches.function_wrapped(modeling_file(layer), ROTARY, trace.rotary))
        with trace:
            result = forward(*args, **kwargs)
    trace.after_module(layer, args, kwargs, result)
    if layer_input is not None and layer_input._version != version:  # The layer adds to its input in place.
        layer_input = None
    wirings[layer] = _wiring(layer, trace, layer_input)
    return result


@contextlib.contextmanager
def observing(layers: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Wiring]]:
    """Run the model once in this block. The dictionary then has the wiring of each layer that was called."""
    wirings: dict[nn.Module, Wiring] = {}
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patches.forward_wrapped(layer, functools.partial(_traced, layer, wirings)))
        yield wirings
