"""One run of TRL's GRPO without vLLM, under a launcher. Its argument is a JSON file that `bench.grpo` writes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import datasets
import torch.distributed as dist
import trl
from transformers import AutoTokenizer

from bench.agent_tools import TOOLS
from bench.grpo_reward import arbitrary
from bench.peer import load_model, lora, start, weights_precision
from zerotune.distributed import meters
from zerotune.formats import Json


def counting_turns(
    completions: list[list[Json]], completion_ids: list[list[int]], log_metric: Callable[..., None], **columns: object
) -> list[float]:
    """The same reward. TRL does not log the turns of an episode itself."""
    turns = sum(message["role"] == "assistant" for messages in completions for message in messages)
    log_metric("turns", turns / len(completions))
    return arbitrary(completion_ids)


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
    has_tools = "tools" in job
    trainer = trl.GRPOTrainer(
        load_model(job["model_name"], precision, job["random_init"], "sdpa"),
        counting_turns if has_tools else arbitrary,
        arguments,
        datasets.Dataset.from_list(list(map(json.loads, Path(job["dataset_name"]).read_text().splitlines()))),
        processing_class=AutoTokenizer.from_pretrained(job["model_name"]),
        peft_config=lora(job["lora_r"]),
        callbacks=[clock],
        tools=list(TOOLS) if has_tools else None,
    )
    trainer.train()
    assert trainer.is_deepspeed_enabled == uses_deepspeed
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, meters.memory(clock.device).peak)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    lengths = [line["completions/mean_length"] for line in lines]
    if dist.get_rank() == 0:
        result = {"seconds": clock.seconds, "lengths": lengths, "peak_memory_bytes": max(peaks)}
        if has_tools:
            result["turns"] = [line["turns"] for line in lines]
            result["tool_calls"] = [line["tools/call_frequency"] for line in lines]
            result["tool_failures"] = [line["tools/failure_frequency"] for line in lines]
            result["equal_rewards_share"] = [line["frac_reward_zero_std"] for line in lines]
        file.with_name("peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
