"""One run of TRL's GRPO without vLLM, under a launcher. Its argument is a JSON file that `bench.grpo` writes."""

import json
import sys
from pathlib import Path

import datasets
import torch.distributed as dist
import trl
from transformers import AutoTokenizer

from bench.grpo_reward import arbitrary
from bench.peer import load_model, lora, start, weights_precision
from zerotune.distributed import meters


def main() -> None:
    job = json.loads((file := Path(sys.argv[1])).read_text())
    uses_deepspeed = "deepspeed" in job["arguments"]
    clock = start(uses_deepspeed)
    precision = weights_precision(job["precision"], job["lora_r"], uses_deepspeed)
    trl.trainer.utils._use_triton = lambda device: True  # It then sends only completions through the head on a CPU too.
    arguments = trl.GRPOConfig(
        file.parent / "trl",
        use_cpu=clock.device.type == "cpu",
        bf16=job["precision"] == "bf16",
        fp16=job["precision"] == "fp16",
        tf32=clock.device.type == "cuda" or None,
        optim="adamw_torch_fused",
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **job["arguments"],
    )
    trainer = trl.GRPOTrainer(
        load_model(job["model_name"], precision, job["random_init"], "sdpa"),
        arbitrary,
        arguments,
        datasets.Dataset.from_list(list(map(json.loads, Path(job["dataset_name"]).read_text().splitlines()))),
        processing_class=AutoTokenizer.from_pretrained(job["model_name"]),
        peft_config=lora(job["lora_r"]),
        callbacks=[clock],
    )
    trainer.train()
    assert trainer.is_deepspeed_enabled == uses_deepspeed
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, meters.memory(clock.device).peak)
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    if dist.get_rank() == 0:
        result = {"seconds": clock.seconds, "lengths": lengths, "peak_memory_bytes": max(peaks)}
        file.with_name("peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
