"""SFT, DPO and GRPO on images, against TRL, in interleaved runs.

Both have the same weights, rows, order, optimizer, precision and image processor. The tower is frozen, and neither uses
gradient checkpointing. Every row has a picture of its own and is seen once, so no step gains from an earlier one's
features. The losses must agree at every step. In GRPO the two draw different samples, so their lengths are compared.

The first round tries TRL with DDP at each micro-batch size, and then with ZeRO at the fastest size. Later rounds repeat
the fastest setting. TRL's time leaves out its data loader, as if workers on cores of their own hid it completely.
zerotune's includes its reference pass, and the decoding of the next step's images. With images, TRL refuses packing,
padding-free batches, precomputed reference log-probs and continuous batching. Its loss is always chunked.

With LoRA, zerotune also trains the embeddings of tokens that the model has never trained, such as SmolVLM's stop token.
TRL does not, so compare such a model in full.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from bench import grpo_reward
from bench.contenders import BATCH_KEYS, peer_config
from bench.image_results import Comparison, ImageRun, write_image_results
from bench.image_rows import write_image_rows
from bench.launch import launch
from bench.results import OURS
from bench.synthetic_images import VISION_SHAPES, write_vision_model
from zerotune import console
from zerotune.checkpoint.folder import read_metrics
from zerotune.distributed import device as devices
from zerotune.errors import ZerotuneError
from zerotune.formats import Json
from zerotune.options.resolved import LOSS_TOLERANCE
from zerotune.settings import request
from zerotune.training.resolve import resolve

_ANSWER_COLUMNS = {"SFT": ("completion",), "DPO": ("chosen", "rejected"), "GRPO": ()}
_MICRO_BATCHES = {"SFT": (1, 2, 4), "DPO": (1, 2), "GRPO": (4, 8)}
"""Rows of different lengths are padded, so small batches may win. A group's completions have one prompt length."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    objectives = list(_ANSWER_COLUMNS)
    shapes = ", ".join(VISION_SHAPES)
    parser.add_argument("--model", default="small", help=f"a hub id, a folder, or a random Qwen3-VL: {shapes}")
    parser.add_argument(
        "--objectives", type=str.upper, nargs="+", choices=objectives, default=objectives, help="to run"
    )
    parser.add_argument("--output_dir", type=Path, default=Path("runs/compare-images"), help="for results.md and .json")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--lora_r", type=int, default=0, help="0 trains the whole decoder")
    parser.add_argument("--batch_size", type=int, default=8, help="rows per step of SFT and DPO")
    parser.add_argument("--prompts", type=int, default=2, help="per step of GRPO")
    parser.add_argument("--num_generations", type=int, default=8, help="completions per prompt")
    parser.add_argument("--image_tokens", type=int, default=300, help="the pictures' median area, in 32 x 32 pixels")
    parser.add_argument("--answer_tokens", type=int, default=32, help="the answers' median, and a completion's limit")
    parser.add_argument("--max_pixels", type=int, default=1024 * 1024, help="as zerotune's, for both trainers")
    parser.add_argument("--warmup_steps", type=int, default=1, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=2, help="timed steps per run")
    parser.add_argument("--repeats", type=int, default=1, help="rounds")
    parser.add_argument("--micro_batches", type=int, nargs="+", help=f"TRL's to try; if not given, {_MICRO_BATCHES}")
    parser.add_argument("--zero_stages", type=int, nargs="*", choices=(2, 3), default=[2], help="TRL's to try, if any")
    return parser.parse_args()


class ImageArena:
    """One objective's workload, and the folder in which its runs take place."""

    def __init__(self, objective: str, model: str, parsed: argparse.Namespace) -> None:
        self.objective = objective
        self.parsed = parsed
        self.folder: Path = parsed.output_dir / objective.lower()
        self.samples = objective == "GRPO"
        self.flags = self._flags(model)
        self.total_steps = parsed.warmup_steps + parsed.steps
        rows_per_step = parsed.prompts * parsed.num_generations if self.samples else parsed.batch_size
        self.rank_share, remainder = divmod(rows_per_step, parsed.ranks)
        sizes = parsed.micro_batches or _MICRO_BATCHES[objective]
        self.micro_batches = [size for size in sizes if self.rank_share % size == 0]
        if remainder or not self.micro_batches:
            raise SystemExit(f"{objective}: TRL cannot divide {rows_per_step} rows into such micro-batches per rank.")

        self.folder.mkdir(parents=True, exist_ok=True)
        write_image_rows(
            Path(self.flags["dataset_name"]),
            AutoTokenizer.from_pretrained(model),
            self.total_steps * self.flags["batch_size"],
            _ANSWER_COLUMNS[objective],
            parsed.image_tokens,
            parsed.answer_tokens,
        )
        device = devices.describe(devices.local_device(), parsed.ranks)
        self.job = resolve(request(self.flags, parsed.ranks), device, node_size=parsed.ranks)
        self.precision = self.job.setup.execution.precision

    def _flags(self, model: str) -> Json:
        """zerotune's options."""
        parsed = self.parsed
        flags = {
            "model_name": model,
            "dataset_name": str(self.folder / "rows.jsonl"),
            "output_dir": str(self.folder / "zerotune"),
            "batch_size": parsed.batch_size,
            "lora_r": parsed.lora_r,
            "max_pixels": parsed.max_pixels,
            # It is large enough for a wrong update to show in the next step's loss.
            "learning_rate": 2e-4 if parsed.lora_r else 2e-5,
            "lr_scheduler": "constant",
            "warmup": 0,
            "weight_decay": 0,
            "seed": 42,
            "gradient_checkpointing": "none",
            "eval_fraction": 0,
            "no_shuffle": True,
            "bench_start": parsed.warmup_steps,
            "bench_steps": parsed.steps,
        }
        if not self.samples:
            return flags
        return flags | {
            "batch_size": parsed.prompts,
            "num_generations": parsed.num_generations,
            "max_completion_length": parsed.answer_tokens,
            "reward_funcs": f"{grpo_reward.__file__}:arbitrary",
        }

    def _launch(self, name: str, settings: Json, *program: str) -> bool:
        file = self.folder / "settings.json"
        file.write_text(json.dumps(settings))
        return launch(self.folder / f"{name.replace(',', '').replace(' ', '_')}.log", self.parsed.ranks, *program, file)

    def _timed_mean(self, values: list[float]) -> float:
        return statistics.mean(values[self.parsed.warmup_steps :])

    def run_zerotune(self) -> ImageRun | None:
        if not self._launch(OURS, self.flags, "zerotune", "--config"):
            return None
        home = Path(self.flags["output_dir"])
        bench = json.loads((home / "bench.json").read_text())
        lines = read_metrics(home)
        seconds = bench["seconds_per_step"]["mean"] + bench["reference_seconds"] / self.parsed.steps
        if self.samples:
            length = self._timed_mean([line["completion_length"] for line in lines])
            return ImageRun(seconds, bench["peak_memory_bytes"], [], length)
        return ImageRun(seconds, bench["peak_memory_bytes"], [line["loss"] for line in lines], None)

    def _trl_arguments(self, micro_batch: int, zero_stage: int) -> Json:
        own: Json = {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": self.rank_share // micro_batch,
            "max_steps": self.total_steps,
        }
        if self.samples:
            own |= {name: self.flags[name] for name in ("num_generations", "max_completion_length")}
            own["shuffle_dataset"] = False
        else:
            own |= {"train_sampling_strategy": "sequential", "max_length": None}
        if not zero_stage:
            return own | {"ddp_find_unused_parameters": False}
        config = peer_config(self.job.setup.deepspeed_config(), self.job.device.is_gpu)
        config["zero_optimization"]["stage"] = zero_stage
        return own | {"deepspeed": config | dict.fromkeys(BATCH_KEYS, "auto")}

    def run_trl(self, name: str, micro_batch: int, zero_stage: int) -> ImageRun | None:
        """With a `zero_stage` of 0, the ranks train with PyTorch's DDP."""
        settings = self.flags | {"trainer": self.objective, "precision": self.precision}
        settings["arguments"] = self._trl_arguments(micro_batch, zero_stage)
        if not self._launch(name, settings, "bench.images_peer"):
            return None
        result = json.loads((self.folder / "peer.json").read_text())
        length = self._timed_mean(result["lengths"]) if self.samples else None
        seconds = self._timed_mean(result["seconds"])
        return ImageRun(seconds, result["peak_memory_bytes"], result.get("losses", []), length)


def measure(arena: ImageArena, comparison: Comparison) -> Iterator[tuple[str, ImageRun | None]]:
    """Each contender's name and run. The caller adds it to `comparison`, which decides what runs next."""
    settings: dict[str, tuple[int, int]] = {}
    yield OURS, arena.run_zerotune()
    for size in arena.micro_batches:
        name = f"TRL, DDP, micro-batch {size}"
        settings[name] = (size, 0)
        yield name, arena.run_trl(name, size, 0)

    # If DDP has failed at every size, the model may fit only with ZeRO.
    size = settings[comparison.rivals[0]][0] if comparison.rivals else min(arena.micro_batches)
    for stage in arena.parsed.zero_stages:
        name = f"TRL, ZeRO-{stage}, micro-batch {size}"
        settings[name] = (size, stage)
        yield name, arena.run_trl(name, size, stage)
    if not comparison.rivals:
        raise SystemExit("The comparison needs a run of TRL.")

    fastest = comparison.rivals[0]
    for _ in range(arena.parsed.repeats - 1):
        yield OURS, arena.run_zerotune()
        yield fastest, arena.run_trl(fastest, *settings[fastest])


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    model = parsed.model
    if model in VISION_SHAPES:
        model = str(parsed.output_dir / "model")
        write_vision_model(Path(model), parsed.model)
    try:
        arenas = [ImageArena(objective, model, parsed) for objective in parsed.objectives]
    except ZerotuneError as error:
        raise SystemExit(f"error: {error}") from None

    options = vars(parsed) | {"precision": arenas[0].precision}
    comparisons: dict[str, Comparison] = {}
    disagreeing = []
    for arena in arenas:
        comparison = comparisons.setdefault(arena.objective, Comparison())
        for name, run in measure(arena, comparison):
            if run:
                comparison.runs.setdefault(name, []).append(run)
                write_image_results(parsed.output_dir, options, comparisons)  # A stopped comparison keeps its runs.
                print(f"{arena.objective}, {name}: {run.seconds:.2f} s per step", flush=True)
            elif name == OURS:
                raise SystemExit(f"The comparison needs a run of {OURS}.")
        for name in comparison.rivals:
            if not comparison.loss_gap(name) <= LOSS_TOLERANCE[arena.precision]:  # This also catches NaN.
                disagreeing.append(f"{arena.objective} with {name}")
    print(f"\n{write_image_results(parsed.output_dir, options, comparisons)}")
    if disagreeing:
        raise SystemExit(f"The losses disagree, so the trainers did not do the same work: {'; '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
