"""Choose a model's fused kernels, by running its own layers with and without them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from zerotune.data.example import Example
from zerotune.distributed import patches
from zerotune.distributed.parameters import shape_of
from zerotune.errors import first_line
from zerotune.kernels.choice import Chooser, close
from zerotune.model.layers import undisturbed
from zerotune.model.path import ForwardPath
from zerotune.model.structure.quantized import is_quantized
from zerotune.model.structure.skeleton import body, decoder_layers, text_decoder, weight_shape
from zerotune.model.transforms import fusion
from zerotune.model.transforms.fusion import ELEMENTWISE, LINEAR, Switches
from zerotune.model.transforms.wiring import Wiring, observing
from zerotune.packing.batch import Batch, collate

_PROBE_TOKENS = 24
_LONGEST_SEQUENCE = 512
_COMPARED_VALUES = 1 << 16


class _LayerCall(NamedTuple):
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _AllCaptured(Exception):
    """It ends a forward pass early."""


def _only_first_input(_: object, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
    return hidden.tanh()


def _is_mlp_experts(name: str, module: nn.Module) -> bool:
    """One module that runs all the experts of an MLP. Experts of attention, as in JetMoE, are not called as one."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return name.rpartition(".")[2] == "experts" and "attention" not in name and not is_container


def _random_like(parameter: Tensor, generator: torch.Generator | None) -> Tensor:
    shape = shape_of(parameter)
    if is_quantized(parameter):
        size = shape.numel() * parameter.element_size()
        packed = torch.randint(256, (size,), generator=generator, dtype=torch.uint8, device=parameter.device)
        return packed.view(parameter.dtype).view(shape)
    values = torch.randn(shape, generator=generator, dtype=parameter.dtype, device=parameter.device)
    # The scales are about those of a real matrix and of a norm's weight, so that activations keep their usual size.
    if len(shape) > 1:
        return values.mul_(shape[-1] ** -0.5)
    return values.mul_(0.2).add_(0.5)


@contextlib.contextmanager
def _with_random_weights(layers: Sequence[nn.Module], device: torch.device) -> Iterator[list[Tensor]]:
    """Gives the matrices and the norms' weights that train.

    The real weights will not do. They may be sharded, a new adapter's B is zero and hides mistakes, and some trained
    layers magnify rounding errors. Experts are skipped, since rounding may send a token to other ones.
    """
    generator = None
    if layers:  # Without trials the device may be `meta`, which has no generator.
        generator = torch.Generator(device).manual_seed(0)
    trained = []
    with contextlib.ExitStack() as stack:
        # ZeRO-3's linear function would gather the real weight in its backward pass.
        stack.enter_context(patches.linear_replaced(torch._C._nn.linear))
        for layer in layers:
            skipped: set[nn.Module] = set()
            for name, module in layer.named_modules():
                if _is_mlp_experts(name, module):
                    stack.enter_context(patches.forward_wrapped(module, _only_first_input))
                    skipped.update(module.modules())
                if module in skipped:
                    continue
                for key, parameter in module.named_parameters(recurse=False):
                    stack.enter_context(patches.values_replaced(parameter, _random_like(parameter, generator)))
                    # The gradient of a key's bias may be zero by symmetry, and would then be pure rounding error.
                    if parameter.requires_grad and key == "weight":
                        trained.append(parameter)
        yield trained


@torch.enable_grad()
def _run_layers(calls: Sequence[_LayerCall], trained: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's output, and the gradients of the inputs and of what trains."""
    inputs = [call.args[0].detach().requires_grad_() for call in calls]
    outputs = []
    for (layer, args, kwargs), hidden in zip(calls, inputs, strict=True):
        # The layer gets a copy, since it may change its input in place.
        outputs.append(tree_leaves(layer.forward(hidden.clone(), *args[1:], **kwargs))[0])
    # The inputs are random already, so flipping them gives the outputs' gradients without another draw.
    upstream = [call.args[0].flip(-1) for call in calls]
    gradients = torch.autograd.grad(outputs, [*inputs, *trained], upstream, allow_unused=True)
    input_gradients = gradients[: len(inputs)]
    weight_gradients = gradients[len(inputs) :]
    # In half precision, a tensor of a few values may differ by chance. So the matrices' gradients are compared
    # together, and so are the vectors'.
    by_dimensions: dict[int, list[Tensor]] = defaultdict(list)
    for gradient in weight_gradients:
        if gradient is not None:
            by_dimensions[gradient.dim()].append(gradient.flatten()[:_COMPARED_VALUES])
    results = [output.detach() for output in outputs]
    return [*results, *input_gradients, *map(torch.cat, by_dimensions.values())]


def _signature(layer: nn.Module, wiring: Wiring) -> list[object]:
    """Layers with the same signature run the same kernels."""
    weights = [[name, weight_shape(weight), weight.requires_grad] for name, weight in layer.named_parameters()]
    is_4bit = any(map(is_quantized, layer.parameters()))
    counts = [len(wiring.linear_groups), len(wiring.gates), len(wiring.branches), len(wiring.qk_norms)]
    return [type(layer).__name__, weights, is_4bit, wiring.has_rotary, counts]


@dataclass(frozen=True)
class Fuser:
    """A model that has passed the self-check, and what its kernels are chosen for."""

    model: PreTrainedModel
    path: ForwardPath
    device: torch.device
    tokens: int
    """In the micro-batch on which the kernels are compared."""
    longest: int
    chooser: Chooser
    any_rank: Callable[[object], object]

    def _batch(self, tokens: int) -> Batch:
        random = np.random.RandomState(0)
        vocabulary = self.model.config.get_text_config().vocab_size
        length = max(2, min(tokens, self.longest, _LONGEST_SEQUENCE))
        count = max(1, tokens // length)
        # Special tokens tend to lie at either end of a vocabulary.
        rows = random.randint(vocabulary // 8, vocabulary // 2, (count, length))
        examples = [Example.of(ids[:1], ids[1:]) for ids in rows]
        return collate(examples, self.path.layout).to(self.device)

    def _run_model(self, batch: Batch) -> None:
        runnable = body(self.model) if self.path.chunked_head else self.model
        with undisturbed(self.model, self.device):
            runnable(**self.path.inputs(self.model, batch))

    def _capture(self, layers: Sequence[nn.Module]) -> list[_LayerCall]:
        """The arguments that these layers get in a micro-batch, with random hidden states."""
        calls: list[_LayerCall] = []
        generator = torch.Generator(self.device).manual_seed(1)

        def capture(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hidden = torch.empty_like(args[0]).normal_(generator=generator)
            calls.append(_LayerCall(layer, (hidden, *args[1:]), kwargs))
            if len(calls) == len(layers):
                raise _AllCaptured

        with contextlib.ExitStack() as stack, contextlib.suppress(_AllCaptured):
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(capture, with_kwargs=True))
            self._run_model(self._batch(self.tokens))
        return calls

    def _final_norm_calls(self, wirings: dict[nn.Module, Wiring]) -> list[_LayerCall]:
        """The norm after the last layer joins the trials, so that it too is compiled for a micro-batch's size."""
        calls = []
        generator = torch.Generator(self.device).manual_seed(2)
        for module, wiring in wirings.items():
            weight = getattr(module, "weight", None)
            if module in wiring.norms and weight is not None:
                hidden = weight.new_empty(1, self.tokens, *shape_of(weight)).normal_(generator=generator)
                calls.append(_LayerCall(module, (hidden,), {}))
        return calls

    def _choose(self, wirings: dict[nn.Module, Wiring], switches: Switches) -> None:
        """Set the switches. One layer of each kind takes part in the trials."""
        kinds: dict[str, nn.Module] = {}
        for layer in decoder_layers(self.model):
            kinds.setdefault(repr(_signature(layer, wirings[layer])), layer)
        shapes = [self.tokens, self.path.layout, *kinds]
        calls: list[_LayerCall] = []
        if self.chooser.runs_trials:
            calls = self._capture(list(kinds.values())) + self._final_norm_calls(wirings)

        with _with_random_weights([call.layer for call in calls], self.device) as trained:

            def trial(kernels: frozenset[str]) -> list[Tensor]:
                switches.kernels = kernels
                return _run_layers(calls, trained)

            def choose(part: str, kernel: str) -> None:
                options = {"pytorch": switches.kernels, kernel: switches.kernels | {kernel}}
                trials = {name: functools.partial(trial, kernels) for name, kernels in options.items()}
                switches.kernels = options[self.chooser.choose(part, shapes, trials)]

            if any(wiring.linear_groups for wiring in wirings.values()):
                choose("linear layers", LINEAR)
            if any(wiring.has_elementwise for wiring in wirings.values()):
                choose("norms and gates", ELEMENTWISE)

    def _layer_outputs(
        self, layers: Sequence[nn.Module], batch: Batch, passed_on: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Each layer's output. The next layer gets the one in `passed_on`, so that rounding errors do not build up."""
        outputs: list[Tensor] = []

        def note(_: nn.Module, __: object, output: object) -> None:
            hidden = tree_leaves(output)[0]
            outputs.append(hidden.clone())
            if passed_on:
                hidden.copy_(passed_on[len(outputs) - 1])

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(note))
            self._run_model(batch)
        return outputs

    def _fault(
        self, layers: Sequence[nn.Module], batch: Batch, expected: Sequence[Tensor], precision: torch.dtype
    ) -> str | None:
        try:
            outputs = self._layer_outputs(layers, batch, expected)
        except Exception as error:
            return f"does not run in this model: {first_line(error)}"
        for ours, theirs in zip(outputs, expected, strict=True):
            ours = ours.flatten(0, -2).float()
            theirs = theirs.flatten(0, -2).float()
            # Rounding may send a few tokens to other experts, so it is the token with the median error that counts.
            token = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median(dim=0).indices
            if not close(ours[token], theirs[token], precision):
                return "changes this model's output"
        return None

    def fuse(self, spans_modules: bool, precision: torch.dtype) -> frozenset[str]:
        """Install the kernels, turn on those that are chosen, and return their names.

        A kernel `spans_modules` only if all of a layer's weights are whole for the length of its forward.
        """
        final_norms = [child for child in text_decoder(self.model).children() if "Norm" in type(child).__name__]
        batch = self._batch(_PROBE_TOKENS)
        layers = [*decoder_layers(self.model), *final_norms]
        with observing(layers) as wirings:
            expected = self._layer_outputs(layers, batch)
        if not spans_modules:
            wirings = {layer: wiring.within_modules() for layer, wiring in wirings.items()}

        switches = Switches()
        for layer, wiring in wirings.items():
            fusion.install(layer, wiring, switches)
        self._choose(wirings, switches)

        # The trials have run only some layers, so each layer of the finished model is compared with what it was.
        if switches.kernels and self.chooser.runs_trials:
            # A fault on any rank turns the kernels off on all of them, so that every rank runs the same code.
            fault = self.any_rank(self._fault(layers, batch, expected, precision))
            if fault:
                for kernel in sorted(switches.kernels):
                    self.chooser.withdraw(kernel, str(fault))
                switches.kernels = frozenset()
        return switches.kernels
