"""How much memory a rank needs, by part. `plan` prints it, and the "auto" settings follow from it."""

from dataclasses import dataclass

from zerotune.engine.config import deepspeed_config
from zerotune.hardware import GIB, Device
from zerotune.model.head import CHUNK_ELEMENTS
from zerotune.model.shape import Shape
from zerotune.options import Settings
from zerotune.options.deepspeed_json import Json

USABLE = 0.9
"""Of a device's memory. The rest is left to the allocator's fragmentation."""
_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)
_CPU_BUDGET = 2048
_NF4_BYTES = 0.516  # half a byte a weight, and the scales
_STATE_BYTES = {"adamw": 8.0, "rmsprop": 4.0, "adamw_8bit": 2.03}
_RUNTIME = {True: 1.0 * GIB, False: 0.55 * GIB}  # CUDA's context and NCCL; on a CPU, the libraries themselves


@dataclass(frozen=True)
class Load:
    """What the data asks of a rank."""

    longest: int
    """Tokens in the largest example, which runs whole whatever the budget."""
    step_tokens: int
    """Tokens in the largest step, over all ranks."""
    learned_share: float


@dataclass(frozen=True)
class Footprint:
    parts: dict[str, int]
    host: int
    """Bytes a rank that offloading keeps in host memory."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def weight_bytes(shape: Shape, settings: Settings) -> float:
    width = 4 if settings.options.precision == "fp32" else 2
    quantized = shape.linear_parameters if settings.options.load_in_4bit else 0
    return (shape.parameters - quantized + shape.adapter) * width + quantized * _NF4_BYTES


def kept_gathered(shape: Shape, zero: Json) -> float:
    """Weights that stay whole from the forward pass to the backward: those needed again within the reuse distance."""
    return float(min(shape.parameters, zero.get("stage3_max_reuse_distance", 10**9) / 2))


def _activations(shape: Shape, settings: Settings, load: Load, on_gpu: bool) -> float:
    options = settings.options
    assert options.micro_batch_tokens is not None
    width = 4 if options.precision == "fp32" else 2
    tokens = max(load.longest, min(options.micro_batch_tokens, load.step_tokens / settings.ranks))
    recomputed = min(int(options.gradient_checkpointing), shape.layers)
    # Kept for the backward pass: each norm's input, normalised value and output; query, key, value and attention's
    # output (twice); and the MLP's gate, activation, value and product. A frozen weight needs no input.
    layer = 6 * shape.hidden + 3 * shape.attention_width + 2 * shape.key_width + 4 * shape.mlp_width
    kept = recomputed * shape.hidden + (shape.layers - recomputed + 2) * layer
    logits = tokens * load.learned_share * shape.vocabulary
    if options.layout == "padded":
        return tokens * kept * width * 1.5 + min(logits, CHUNK_ELEMENTS["cuda" if on_gpu else "cpu"]) * 8
    return tokens * kept * width + min(logits, CHUNK_ELEMENTS["cuda" if on_gpu else "cpu"]) * 8


def footprint(shape: Shape, settings: Settings, load: Load, on_gpu: bool) -> Footprint:
    options, ranks, json = settings.options, settings.ranks, settings.deepspeed
    zero = deepspeed_config(settings, shape, on_gpu)["zero_optimization"]
    width, stage = 4 if options.precision == "fp32" else 2, zero["stage"]
    weights, trained = weight_bytes(shape, settings), shape.trainable / ranks
    sharded = {
        "weights": weights / (ranks if stage == 3 else 1),
        "gradients": 4 * trained * (ranks if stage == 1 else 1),
        "optimizer": (4 + _STATE_BYTES[options.optimizer]) * trained,
    }
    whole = shape.parameters + shape.adapter
    gathered = 0.0
    if stage == 3 and ranks > 1:
        live = min(
            whole,
            kept_gathered(shape, zero)
            + zero.get("stage3_prefetch_bucket_size", 0)
            + shape.layer_parameters
            + shape.largest_parameter,
        )
        gathered = live * weights / whole
    share = shape.trainable / whole
    # The bucket and its copy for reducing; whole gradients of a layer; and of the head, twice where it is tied.
    unreduced = 2 * zero["reduce_bucket_size"] + share * shape.layer_parameters
    unreduced += 0 if options.adapted else shape.hidden * shape.vocabulary * (2 if shape.tied else 1)
    parts = {
        **sharded,
        "activations": _activations(shape, settings, load, on_gpu),
        "buffers": gathered + unreduced * width,
    }
    offloaded = ("gradients", "optimizer") * json.offloads("optimizer") + ("weights",) * json.offloads("param")
    host = sum(sharded[name] for name in offloaded) + 4 * trained * json.offloads("optimizer")
    if on_gpu:
        parts |= dict.fromkeys(offloaded, 0.0)
    if options.load_in_4bit:  # each rank loads the whole quantized model before it is sharded
        parts["buffers"] += max(0.0, weights + shape.largest_parameter * width - sum(parts.values()))
    parts["runtime"] = _RUNTIME[on_gpu]
    return Footprint({name: int(value) for name, value in parts.items()}, int(host))


def settle(settings: Settings, shape: Shape, load: Load, device: Device) -> Settings:
    """Resolve every "auto" that depends on the device. Total memory decides, not free, so a restart chooses alike."""
    options = settings.options
    if options.precision == "auto":
        settings = settings.with_options(precision=device.precision)
    wanted = options.gradient_checkpointing
    counts = (
        range(shape.layers + 1)
        if wanted == "auto"
        else [min(shape.layers, int({"all": shape.layers, "none": 0}.get(str(wanted), wanted)))]
    )
    budgets = [budget for budget in _BUDGETS if device.is_gpu or budget <= _CPU_BUDGET]
    budgets = [options.micro_batch_tokens] if options.micro_batch_tokens else budgets
    # Up to 4,096 tokens a larger micro-batch is worth recomputing for; past that, recomputing less comes first.
    large, small = [each for each in budgets if each >= 4096], [each for each in budgets if each < 4096]
    choices = [(budget, count) for count in counts for budget in large] + [
        (budget, count) for budget in small for count in counts
    ]
    for budget, count in choices:
        settings = settings.with_options(micro_batch_tokens=budget, gradient_checkpointing=count)
        if footprint(shape, settings, load, device.is_gpu).peak <= USABLE * device.memory:
            break
    return settings
