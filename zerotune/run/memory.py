"""How much memory a rank needs, by part. `plan` prints it, and the "auto" settings follow from it."""

import math
from dataclasses import dataclass

from zerotune.engine.config import deepspeed_config
from zerotune.hardware import GIB, HEAP_LIMIT, Device
from zerotune.model.head import CHUNK_ELEMENTS
from zerotune.model.shape import Shape
from zerotune.options import Settings
from zerotune.options.deepspeed_json import Json

_USABLE = 0.9
"""Of a device's memory. The rest is left to the allocator's fragmentation."""
_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)
_CPU_BUDGET = 2048
_NF4_BYTES = 0.516  # half a byte a weight, and the scales
_STATE_BYTES = {"adamw": 8.0, "rmsprop": 4.0, "adamw_8bit": 2.03}
_RUNTIME = {True: 1.0 * GIB, False: 0.55 * GIB}  # CUDA's context and NCCL; on a CPU, the libraries themselves
_ADAPTER_LIBRARIES = 0.08 * GIB
_OFFLOADED_WITH = {"gradients": "optimizer", "optimizer": "optimizer", "weights": "param"}
_PADDING = 1.5  # an allowance: it depends on how lengths fall together


@dataclass(frozen=True)
class Load:
    """What the data asks of a rank."""

    longest: int
    """Tokens in the largest example, which runs whole whatever the budget."""
    step_tokens: frozenset[int]
    """The sizes of the steps, over all ranks."""
    learned_share: float

    def micro_batch(self, budget: int, ranks: int) -> float:
        """The largest: a rank's share of a step is cut into the fewest even parts that fit the budget."""
        shares = (tokens / ranks for tokens in self.step_tokens)
        return max(self.longest, *(share / math.ceil(share / budget) for share in shares))


@dataclass(frozen=True)
class Footprint:
    parts: dict[str, int]
    host: int
    """Bytes a rank that offloading keeps in host memory."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def fits(self, device: Device) -> bool:
        return self.peak <= _USABLE * device.memory


def weight_bytes(shape: Shape, settings: Settings) -> float:
    quantized = shape.linear_parameters if settings.options.load_in_4bit else 0
    return (shape.parameters - quantized + shape.adapter) * element_bytes(settings) + quantized * _NF4_BYTES


def kept_gathered(shape: Shape, zero: Json) -> float:
    """Weights that stay whole from the forward pass to the backward: those needed again within the reuse distance."""
    return float(min(shape.parameters, zero.get("stage3_max_reuse_distance", 10**9) / 2))


def element_bytes(settings: Settings) -> int:
    return 4 if settings.options.precision == "fp32" else 2


def _activations(shape: Shape, settings: Settings, load: Load, on_gpu: bool) -> float:
    options, width = settings.options, element_bytes(settings)
    assert options.micro_batch_tokens is not None
    tokens = load.micro_batch(options.micro_batch_tokens, settings.ranks)
    recomputed = min(int(options.gradient_checkpointing), shape.layers)
    # Kept for the backward pass: each norm's input, normalised value and output; query, key, value and attention's
    # output (twice); and the MLP's activation, before and after, with a gated one's value and product.
    layer = (
        6 * shape.hidden + 3 * shape.attention_width + 2 * shape.key_width + (4 if shape.gated else 2) * shape.mlp_width
    )
    kept = recomputed * shape.hidden + (shape.layers - recomputed + 2) * layer  # and a layer's gradients
    logits = min(tokens * load.learned_share * shape.vocabulary, CHUNK_ELEMENTS["cuda" if on_gpu else "cpu"])
    return tokens * kept * width * (_PADDING if options.layout == "padded" else 1) + logits * (4 if width == 4 else 8)


def _buffers(shape: Shape, settings: Settings, zero: Json, on_gpu: bool) -> float:
    width, whole, gathered = element_bytes(settings), shape.parameters + shape.adapter, 0.0
    if zero["stage"] == 3 and settings.ranks > 1:
        in_use = zero.get("stage3_prefetch_bucket_size", 0) + shape.layer_parameters + shape.largest_parameter
        gathered = min(whole, kept_gathered(shape, zero) + in_use) * weight_bytes(shape, settings) / whole
    # The backward pass begins with the head's whole gradient beside the gathered weights. It ends with the
    # embedding's, its copy for reducing and, where they are tied, the head's still.
    head = 0 if settings.options.adapted else shape.hidden * shape.vocabulary * width
    peak = max(gathered + head, head * (shape.tied + min(2, settings.ranks)))
    if not on_gpu and shape.hidden * shape.mlp_width * width < HEAP_LIMIT:
        peak += gathered  # small tensors come from the heap, which does not give back what gathering leaves free
    return float(peak + (2 * zero["reduce_bucket_size"] + shape.trainable / whole * shape.layer_parameters) * width)


def footprint(shape: Shape, settings: Settings, load: Load, on_gpu: bool) -> Footprint:
    options, ranks, json = settings.options, settings.ranks, settings.deepspeed
    zero = deepspeed_config(settings, shape, on_gpu)["zero_optimization"]
    weights, trained = weight_bytes(shape, settings), shape.trainable / ranks
    parts = {
        "weights": weights / (ranks if zero["stage"] == 3 else 1),
        "gradients": 4 * trained * (ranks if zero["stage"] == 1 else 1),
        "optimizer": (4 + _STATE_BYTES[options.optimizer]) * trained,
        "activations": _activations(shape, settings, load, on_gpu),
        "buffers": _buffers(shape, settings, zero, on_gpu),
    }
    offloaded = [name for name, what in _OFFLOADED_WITH.items() if json.offloads(what)]
    host = sum(parts[name] for name in offloaded) + 4 * trained * json.offloads("optimizer")
    if on_gpu:
        parts |= dict.fromkeys(offloaded, 0.0)
    if options.load_in_4bit:  # each rank loads the whole quantized model; on a CPU the stored one is resident too
        loading = weights + shape.largest_parameter * element_bytes(settings) + (0 if on_gpu else 2 * shape.parameters)
        parts["buffers"] += max(0.0, loading - sum(parts.values()))
    parts["runtime"] = _RUNTIME[on_gpu] + _ADAPTER_LIBRARIES * (options.adapted and not on_gpu)
    return Footprint({name: int(value) for name, value in parts.items()}, int(host))


def settle(settings: Settings, shape: Shape, load: Load, device: Device) -> Settings:
    """Resolve every "auto" that depends on the device. Total memory decides, not free, so a restart chooses alike."""
    options = settings.options
    if options.precision == "auto":
        settings = settings.with_options(precision=device.precision)
    wanted = options.gradient_checkpointing
    fixed = {"all": shape.layers, "none": 0}.get(str(wanted), wanted)
    counts = range(shape.layers + 1) if wanted == "auto" else [min(shape.layers, int(fixed))]
    budgets = [budget for budget in _BUDGETS if device.is_gpu or budget <= _CPU_BUDGET]
    budgets = [options.micro_batch_tokens] if options.micro_batch_tokens else budgets
    # Up to 4,096 tokens a larger micro-batch is worth recomputing for; past that, recomputing less comes first.
    large, small = [each for each in budgets if each >= 4096], [each for each in budgets if each < 4096]
    choices = [(budget, count) for count in counts for budget in large]
    choices += [(budget, count) for budget in small for count in counts]
    for budget, count in choices:
        settings = settings.with_options(micro_batch_tokens=budget, gradient_checkpointing=count)
        if footprint(shape, settings, load, device.is_gpu).fits(device):
            break
    return settings
