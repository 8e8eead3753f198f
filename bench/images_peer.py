"""One run of TRL on images, under a launcher. Its argument is a JSON file that `bench.images` writes."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
import trl
from peft import LoraConfig
from torch.nn import Linear
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel

from bench.grpo_reward import arbitrary
from bench.peer import start, weights_precision
from zerotune.data.images.processor_class import load_processor
from zerotune.data.images.resolution import limited_settings
from zerotune.distributed import meters
from zerotune.formats import Json
from zerotune.model.loading.load import DTYPES
from zerotune.model.structure import towers


def processor_of(name: str, max_pixels: int) -> Any:
    """The model's own processor, with zerotune's resolution and zerotune's targets."""
    model_type = AutoConfig.from_pretrained(name).model_type
    processor = load_processor(name, None, model_type)
    settings = limited_settings(processor.image_processor, max_pixels) or {}
    processor.image_processor = type(processor.image_processor).from_pretrained(name, **settings)
    # TRL would also learn a newline after the answer's stop token.
    processor.chat_template = (
        f"{{% set rendered %}}{processor.chat_template}{{% endset %}}"
        "{{ rendered if add_generation_prompt else rendered | trim }}"
    )
    return processor


def model_of(name: str, precision: str) -> PreTrainedModel:
    """The tower and its projector are frozen, so no backward pass goes through them."""
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=DTYPES[precision], attn_implementation="sdpa")
    for tower in towers.of_images(model).values():
        tower.requires_grad_(False)
    return model


def decoder_lora(model: PreTrainedModel, r: int) -> LoraConfig | None:
    """An adapter on every linear layer of the decoder, which is zerotune's default."""
    if not r:
        return None
    in_decoder = set(model.get_decoder().modules())
    layers = [name for name, module in model.named_modules() if module in in_decoder and isinstance(module, Linear)]
    return LoraConfig(r=r, lora_alpha=2 * r, target_modules=layers, task_type="CAUSAL_LM")


def dataset_of(file: str) -> datasets.Dataset:
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def main() -> None:
    file = Path(sys.argv[1])
    job = json.loads(file.read_text())
    uses_deepspeed = "deepspeed" in job["arguments"]
    clock = start(uses_deepspeed)
    trl.trainer.utils._use_triton = lambda device: True  # It then sends only targets through the head on a CPU too.
    arguments = getattr(trl, f"{job['trainer']}Config")(
        file.parent / "trl",
        use_cpu=clock.device.type == "cpu",
        bf16=job["precision"] == "bf16",
        fp16=job["precision"] == "fp16",
        tf32=clock.device.type == "cuda" or None,
        optim="adamw_torch_fused",
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        weight_decay=0.0,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **job["arguments"],
    )
    model = model_of(job["model_name"], weights_precision(job["precision"], job["lora_r"], uses_deepspeed))
    samples = "reward_funcs" in job
    torch.manual_seed(job["seed"])  # An adapter then starts from the same values as zerotune's.
    trainer = getattr(trl, f"{job['trainer']}Trainer")(
        model,
        args=arguments,
        train_dataset=dataset_of(job["dataset_name"]),
        processing_class=processor_of(job["model_name"], job["max_pixels"]),
        peft_config=decoder_lora(model, job["lora_r"]),
        callbacks=[clock],
        **({"reward_funcs": arbitrary} if samples else {}),
    )
    if isinstance(trainer, trl.SFTTrainer):
        # For Qwen3-VL, it would average the micro-batches' mean losses, and not all the step's tokens.
        trainer.model_accepts_loss_kwargs = True
    trainer.train()
    assert trainer.is_deepspeed_enabled == uses_deepspeed

    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, meters.memory(clock.device).peak)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    result: Json = {"seconds": clock.seconds, "peak_memory_bytes": max(peaks)}
    if samples:
        result["lengths"] = [line["completions/mean_length"] for line in lines]
    else:
        result["losses"] = [line["loss"] for line in lines]
    if dist.get_rank() == 0:
        file.with_name("peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
