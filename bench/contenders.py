"""The programs that a comparison times, each as a function that makes one run."""

import functools
import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench import ablations
from bench.launch import launch
from bench.results import OURS, OURS_AT_DEFAULTS, TRL_AT_DEFAULTS, UNCHECKPOINTED, Measurement
from bench.workload import Workload
from zerotune.checkpoint.folder import read_metrics
from zerotune.formats import Json
from zerotune.options.sections import KERNELS
from zerotune.planning.job import Job

Contender = Callable[..., Measurement | None]
"""It is called with its name, and returns None if it failed."""
Contenders = dict[str, Contender]

_FOR_STOCK_COLLECTIVES = {"stage3_max_reuse_distance": 10**9, "stage3_allgather_sequential": False}
"""The ZeRO-3 settings that are faster without zerotune's direct sends: few, large gathers, and each only once."""
_SHARE_FOR_WEIGHTS = 0.7
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def trl_needs_deepspeed(job: Job) -> bool:
    """TRL is faster with PyTorch's DDP wherever the model fits. On a CPU, full fine-tuning is compared on ZeRO-3."""
    sizes = job.setup.sizes
    if not job.device.is_gpu and not sizes.adapter:
        return True
    # A weight that trains has an fp32 value, a gradient and two moments. A reference model may come on top.
    size = 16 * sizes.trainable + job.scenario.weight_bytes
    return size > _SHARE_FOR_WEIGHTS * job.device.memory


def peer_config(ours: Json, on_gpu: bool, at_defaults: bool = False) -> Json:
    """zerotune's DeepSpeed config, changed where other values are better for a peer."""
    config = {key: value for key, value in ours.items() if key != "managed_gradient_accumulation"}
    if at_defaults:
        return config | {"zero_optimization": {"stage": 3}}
    return config | {"zero_optimization": config["zero_optimization"] | ({} if on_gpu else _FOR_STOCK_COLLECTIVES)}


@dataclass
class Arena:
    """One workload, and the folder in which its runs take place."""

    work: Workload
    flags: Json
    """zerotune's options."""
    deepspeed_config: Json
    """What zerotune gives DeepSpeed."""
    folder: Path
    on_gpu: bool
    unshared_flops: float
    """The FLOPs of the timed steps for a trainer that computes every sequence whole, without its padding."""
    trl_uses_deepspeed: bool
    has_fp8: bool
    matmul_throughputs: list[float] = field(default_factory=list)

    def _write(self, name: str, content: Json) -> Path:
        (path := self.folder / name).write_text(json.dumps(content))
        return path

    def _launch(self, name: str, module: str, *words: object, huge_pages: bool) -> bool:
        log = self.folder / f"{name.replace(' ', '_')}.log"
        return launch(log, self.work.ranks, module, *words, huge_pages=huge_pages)

    def _zerotune(self, name: str, changes: Json, without: str | None = None) -> Measurement | None:
        home = self.folder / "zerotune"
        options = self._write("zerotune.yaml", self.flags | changes | {"output_dir": str(home)})
        program = ("bench.ablations", without) if without else ("zerotune",)
        if not self._launch(name, *program, "--config", options, huge_pages=without != ablations.ALLOCATOR):
            return None
        bench, lines = json.loads((home / "bench.json").read_text()), read_metrics(home)
        self.matmul_throughputs.append(bench["peak_tflops_per_device"] * 1e12)
        seconds = sum(line["seconds"] for line in lines[self.work.warmup_steps :])
        flops = bench["tflops_per_device"] * 1e12 * seconds * self.work.ranks
        losses = [line["loss"] for line in lines]
        return Measurement(
            name, seconds + bench["reference_seconds"], flops, bench["peak_memory_bytes"], losses, bench["kernels"]
        )

    def _peer(self, name: str, kind: str, words: Sequence[object], more: Sequence[str] = ()) -> Measurement | None:
        at_defaults, output = "--defaults" in words, self.folder / "peer.json"
        config = peer_config(self.deepspeed_config, self.on_gpu, at_defaults)
        config |= dict.fromkeys(BATCH_KEYS if kind == "trl" else (), "auto")
        files = (self.folder / "workload.json", self._write(f"{kind}.json", config), output)
        if kind != "padded" and not self.trl_uses_deepspeed:
            more = [*more, "--no_deepspeed"]
        module = "bench.unsloth_peer" if kind == "unsloth" else "bench.peer"
        if not self._launch(name, module, kind, *files, *words, *more, huge_pages=not at_defaults):
            return None
        result = json.loads(output.read_text())
        seconds = sum(result["seconds"][self.work.warmup_steps :]) + result["reference_seconds"]
        return Measurement(name, seconds, self.unshared_flops, result["peak_memory_bytes"], result["losses"])

    def ours(self) -> Contenders:
        """zerotune, with the gradient checkpointing that all contenders have."""
        return {OURS: functools.partial(self._zerotune, changes={})}

    def trl_settings(self, micro_batches: list[int] | None) -> Contenders:
        """TRL at each micro-batch size, with the fastest kernels that are installed."""
        share = self.work.batch_size // self.work.ranks
        sizes = micro_batches or [size for size in range(share, 0, -1) if share % size == 0]
        common: list[object] = []
        if self.on_gpu and importlib.util.find_spec("flash_attn"):
            common += ["--attention", "flash_attention_2"]
        if liger := self.on_gpu and importlib.util.find_spec("liger_kernel"):
            common += ["--liger"]
        settings = {f"TRL padded, micro-batch {size}": ["--micro_batch", size] for size in sizes}
        if not self.work.has_pairs and max(sizes) > 1:
            settings[f"TRL padding-free, micro-batch {max(sizes)}"] = ["--micro_batch", max(sizes), "--padding_free"]
        return {
            f"{name}, Liger" if liger else name: functools.partial(self._peer, kind="trl", words=[*words, *common])
            for name, words in settings.items()
        }

    def unsloth(self, micro_batches: list[int] | None) -> Contenders:
        """Unsloth with LoRA on one GPU, if it is installed."""
        is_its_case = self.on_gpu and self.work.ranks == 1 and self.work.lora_r and not self.work.has_pairs
        if not is_its_case or not importlib.util.find_spec("unsloth"):
            return {}
        size = max(micro_batches or [self.work.batch_size])
        words = ["--micro_batch", size]
        return {f"Unsloth, micro-batch {size}": functools.partial(self._peer, kind="unsloth", words=words)}

    def each_kernel(self, chosen: Mapping[str, str]) -> Contenders:
        """zerotune without each of the kernels that it has `chosen`, and with all of them whether they win or not."""
        changes: dict[str, Json] = {
            f"without {kernel}": {"disable_kernels": [kernel]} for kernel in chosen.values() if kernel in KERNELS
        }
        changes["with every kernel"] = {"kernels": "compiled"}
        changes["with no fused kernel"] = {"kernels": "off"}
        if self.has_fp8:
            changes["with fp8"] = {"fp8": True}
        return {f"{OURS} {name}": functools.partial(self._zerotune, changes=change) for name, change in changes.items()}

    def without_checkpointing(self, contenders: Contenders) -> Contenders:
        """zerotune or TRL's settings again, spending memory to save the recomputation."""
        ours, theirs = {"changes": {"gradient_checkpointing": "none"}}, {"more": ["--no_checkpointing"]}
        return {
            name + UNCHECKPOINTED: functools.partial(contender, **(ours if name == OURS else theirs))
            for name, contender in contenders.items()
        }

    def at_defaults(self) -> Contenders:
        """Both programs with nothing tuned. They still take the same steps, so that their losses can be compared."""
        return {
            OURS_AT_DEFAULTS: functools.partial(self._zerotune, changes={"gradient_checkpointing": None}),
            TRL_AT_DEFAULTS: functools.partial(self._peer, kind="trl", words=["--defaults"]),
        }

    def padded_baseline(self) -> Contenders:
        """A plain DeepSpeed loop that pads every row to the maximum length."""
        return {f"padded to {self.work.max_length}": functools.partial(self._peer, kind="padded", words=[])}

    def ablations(self) -> Contenders:
        """zerotune without each of its techniques."""
        config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, **_FOR_STOCK_COLLECTIVES}}
        changes = {ablations.DIRECT_SENDS: {"deepspeed_config": str(self._write("stock_collectives.json", config))}}
        flags = {"prefix sharing": "prefix_sharing", "sharing across ranks": "prefix_across_ranks"}
        return {
            f"without {name}": functools.partial(self._zerotune, changes={flag: False}) for name, flag in flags.items()
        } | {
            f"without {name}": functools.partial(self._zerotune, changes=changes.get(name, {}), without=name)
            for name in ablations.WITHOUT
        }
