"""One run of a peer, under a launcher: TRL, Unsloth, or the baseline that pads every row to the maximum length.

All get zerotune's tokens, in zerotune's order, and its fused optimizer and allocator settings. Under DeepSpeed they
also get its bucket sizes.
With --defaults, TRL gets only the tokens, the order, the precision and the learning rate schedule.
"""

import argparse
import json
import math
import os
import shutil
import time
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, TrainerCallback
from transformers.initialization import no_init_weights
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from bench.workload import Workload
from zerotune.distributed import cpu_speed, meters
from zerotune.distributed import device as devices
from zerotune.distributed.startup import start_deepspeed
from zerotune.formats import Json
from zerotune.model.loading.load import DTYPES


class Clock(TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: list[float] = []

    def now(self) -> float:
        meters.synchronize(self.device)
        dist.barrier()
        return time.perf_counter()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = self.now()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(self.now() - self.started)


def start(uses_deepspeed: bool, is_tuned: bool = True) -> Clock:
    """Claim this rank's device, and join the other ranks."""
    device = devices.claim()
    if device.type == "cuda":  # Claiming the device has turned it off, and PyTorch prefers it on Hopper.
        torch.backends.cuda.enable_cudnn_sdp(True)
    elif is_tuned:
        cpu_speed.keep_freed_memory()
    if uses_deepspeed:
        start_deepspeed(device)
    else:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return Clock(device)


def weights_precision(precision: str, lora_r: int, uses_deepspeed: bool) -> str:
    """DeepSpeed keeps fp32 master weights. Without it, weights that train are in fp32 and run under autocast."""
    return precision if uses_deepspeed or lora_r else "fp32"


def load_model(name: str, precision: str, random_init: bool, attention: str) -> PreTrainedModel:
    torch.manual_seed(42)
    extras = {"dtype": DTYPES[precision], "attn_implementation": attention}
    if not random_init:
        return AutoModelForCausalLM.from_pretrained(name, **extras)
    config = AutoConfig.from_pretrained(name)
    with devices.local_device():  # Drawing billions of numbers on the host would take minutes.
        if is_deepspeed_zero3_enabled():
            return AutoModelForCausalLM.from_config(config, **extras)
        # ZeRO-3 and zerotune build the modules first and then draw each weight once. This gives the same weights.
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(config, **extras)
    model.initialize_weights()
    model.tie_weights()
    return model


def unsloth_model(work: Workload, folder: Path, checkpointing: bool) -> PreTrainedModel:
    """The model with Unsloth's kernels and adapter. Unsloth loads only stored weights, so random ones are saved."""
    from unsloth import FastLanguageModel

    name = work.model
    if work.random_init:
        name = str(folder)
        load_model(work.model, work.precision, True, "sdpa").save_pretrained(folder)
        AutoTokenizer.from_pretrained(work.model).save_pretrained(folder)
    shared = {"max_seq_length": work.max_length, "use_gradient_checkpointing": checkpointing and "unsloth"}
    model, _ = FastLanguageModel.from_pretrained(name, dtype=DTYPES[work.precision], load_in_4bit=False, **shared)
    shutil.rmtree(folder, ignore_errors=True)
    return FastLanguageModel.get_peft_model(model, r=work.lora_r, lora_alpha=2 * work.lora_r, **shared)


def lora(r: int) -> LoraConfig | None:
    return LoraConfig(r=r, lora_alpha=2 * r, target_modules="all-linear", task_type="CAUSAL_LM") if r else None


def on_disk(rows: list[Json], folder: Path) -> datasets.Dataset:
    """TRL's ranks share the reference log-probs through a file beside the data. No run may find the last one's."""
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        datasets.Dataset.from_list(rows).save_to_disk(folder)
    dist.barrier()
    return datasets.load_from_disk(folder)


def dpo_trainer(clock: Clock, reference_calls: list[float]) -> type:
    import trl

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
            return dataset  # it is tokenized already

        def compute_ref_log_probs(self, *args: object, **kwargs: object) -> object:
            started = clock.now()  # the forward passes only: not its second engine, nor its cache
            result = super().compute_ref_log_probs(*args, **kwargs)
            reference_calls.append(clock.now() - started)
            return result

    return Trainer


def run_trl(work: Workload, config: Json | None, variant: argparse.Namespace, clock: Clock) -> Json:
    """Without a DeepSpeed `config`, the ranks train with PyTorch's DDP."""
    import trl

    on_gpu = clock.device.type == "cuda"
    share = work.batch_size // work.ranks
    if variant.defaults:  # Its default micro-batch, reduced if it does not divide a rank's share of the step.
        variant.micro_batch = math.gcd(share, trl.SFTConfig.per_device_train_batch_size)
    else:  # On a CPU, TRL sends unlabelled positions through the head. Make it choose them first, as on a GPU.
        trl.trainer.utils._use_triton = lambda device: True
    if not work.has_pairs:
        sequences, count = work.one_row_per_sequence(work.ranks * variant.micro_batch)
        share = count // work.ranks
    arguments = {
        "output_dir": variant.output.parent / "trl",
        "deepspeed": config,
        "use_cpu": not on_gpu,
        "bf16": work.precision == "bf16",
        "fp16": work.precision == "fp16",
        "per_device_train_batch_size": variant.micro_batch,
        "gradient_accumulation_steps": share // variant.micro_batch,
        "max_steps": work.warmup_steps + work.steps,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "use_liger_kernel": variant.liger,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    checkpointing = work.checkpointing and not variant.no_checkpointing
    tuned: Json = {"tf32": on_gpu or None, "gradient_checkpointing": checkpointing, "optim": "adamw_torch_fused"}
    if config is None:
        tuned["ddp_find_unused_parameters"] = False
    if work.has_pairs:
        # With LoRA under ZeRO-3, TRL's precomputing fails on sharded weights; it switches the adapter off instead.
        tuned["precompute_ref_log_probs"] = config is None or not work.lora_r
        # Larger batches save gathers, which pays on a GPU. On a CPU their padding costs more.
        tuned["precompute_ref_batch_size"] = share if on_gpu else None
    arguments |= {} if variant.defaults else tuned
    reference_calls: list[float] = []
    if not work.has_pairs:
        arguments |= {"padding_free": variant.padding_free, "dataset_kwargs": {"skip_prepare_dataset": True}}
        args, kind = trl.SFTConfig(**arguments), trl.SFTTrainer
        rows = [{"input_ids": ids, "labels": labels} for ids, labels in sequences]
    else:
        args, kind = trl.DPOConfig(**arguments), dpo_trainer(clock, reference_calls)
        rows = []
        for sides in work.rows:
            learned = [[at for at, label in enumerate(labels) if label != -100] for _, labels in sides]
            chosen, rejected = (ids[where[0] : where[-1] + 1] for (ids, _), where in zip(sides, learned, strict=True))
            rows.append({"prompt_ids": sides[0][0][: learned[0][0]], "chosen_ids": chosen, "rejected_ids": rejected})
    if variant.peer == "unsloth":
        model = unsloth_model(work, variant.output.parent / "unsloth-model", checkpointing)
    else:
        precision = weights_precision(work.precision, work.lora_r, config is not None)
        model = load_model(work.model, precision, work.random_init, variant.attention)
    trainer = kind(
        model,
        args=args,
        train_dataset=on_disk(rows, variant.output.parent / "trl-data"),
        processing_class=AutoTokenizer.from_pretrained(work.model),
        peft_config=None if variant.peer == "unsloth" else lora(work.lora_r),
        callbacks=[clock],
    )
    trainer.train()
    assert trainer.args.world_size == work.ranks
    if config:
        assert trainer.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]
    warming_up = len(reference_calls) * work.warmup_steps // (work.warmup_steps + work.steps)  # the rows are in order
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"reference_seconds": sum(reference_calls[warming_up:]), "losses": losses}


def run_padded(work: Workload, config: Json, clock: Clock) -> Json:
    """One row per rank and step, padded to the maximum length. Any row costs the same, so a few are enough to time."""
    import deepspeed

    config = config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    sharding = HfDeepSpeedConfig(config)
    model = load_model(work.model, work.precision, work.random_init, "sdpa")
    if work.lora_r:
        from peft import get_peft_model

        model = get_peft_model(model, lora(work.lora_r), autocast_adapter_dtype=False)
    if work.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": bool(work.lora_r)})
    optimizer = torch.optim.AdamW(
        [tensor for tensor in model.parameters() if tensor.requires_grad], work.learning_rate, fused=True
    )
    engine = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=sharding.config)[0]
    for step in range(3 if clock.device.type == "cuda" else 1):
        ((ids, labels),) = work.rows[(step * work.ranks + dist.get_rank()) % len(work.rows)]
        gap = work.max_length - len(ids)
        columns = {
            "input_ids": ids + [0] * gap,
            "attention_mask": [1] * len(ids) + [0] * gap,
            "labels": labels + [-100] * gap,
        }
        clock.on_step_begin()
        engine.backward(
            engine(
                **{name: torch.tensor([row], device=clock.device) for name, row in columns.items()}, use_cache=False
            ).loss
        )
        engine.step()
        clock.on_step_end()
    clock.seconds = [min(clock.seconds) * work.batch_size / work.ranks] * (work.warmup_steps + work.steps)
    return {"reference_seconds": 0.0, "losses": []}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("trl", "unsloth", "padded"))
    for name in ("workload", "config", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--micro_batch", type=int, default=1)
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--padding_free", action="store_true")
    parser.add_argument("--liger", action="store_true")
    parser.add_argument("--defaults", action="store_true")
    parser.add_argument("--no_checkpointing", action="store_true")
    parser.add_argument("--no_deepspeed", action="store_true")
    variant = parser.parse_args()
    work, config = Workload.load(variant.workload), json.loads(variant.config.read_text())

    clock = start(uses_deepspeed=not variant.no_deepspeed, is_tuned=not variant.defaults)
    if variant.peer == "padded":
        result = run_padded(work, config, clock)
    else:
        result = run_trl(work, None if variant.no_deepspeed else config, variant, clock)
    peaks = [0] * work.ranks
    dist.all_gather_object(peaks, meters.memory(clock.device).peak)
    if os.environ["RANK"] == "0":
        variant.output.write_text(json.dumps(result | {"seconds": clock.seconds, "peak_memory_bytes": max(peaks)}))


if __name__ == "__main__":
    main()
