"""A whole GRPO step, from sampling to the optimizer, against TRL without vLLM, in interleaved runs.

Both have the same prompts, ranks and precision, and neither uses gradient checkpointing unless it is asked for. The
first round tries each of TRL's settings, and the later ones repeat the fastest. The two draw different samples, so the
table also gives the completions' mean length.

With --agent, an episode has three turns with a tool call each, behind a system prompt. The model then has only the
architecture and the tokenizer of --model_name, and follows a script.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import numpy as np

from bench import agent, agent_tools, grpo_reward
from bench.contenders import BATCH_KEYS, peer_config, trl_needs_deepspeed
from bench.launch import launch
from bench.results import OURS, with_range
from zerotune import console
from zerotune.checkpoint.folder import read_metrics
from zerotune.data.tokenizer import load_tokenizer
from zerotune.distributed import device as devices
from zerotune.formats import Json
from zerotune.settings import request
from zerotune.training.resolve import resolve

_SENTENCE = "Shop w{} sold {} apples and {} pears to the people of the town. "
"""The synthetic tokenizer of `make gpu-check` knows only words such as w7."""
_SAME_IN_TRL = ("num_generations", "max_completion_length", "max_tool_calling_iterations")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/compare-grpo"), help="for results.md and .json")
    parser.add_argument("--agent", action="store_true", help="play episodes of three turns with tools")
    parser.add_argument("--prompt_length", type=int, help="tokens: 350, or 1,000 in an agent's system prompt")
    parser.add_argument("--max_completion_length", type=int, help="tokens: 32, or 256 for an agent")
    parser.add_argument("--num_generations", type=int, default=8, help="completions per prompt")
    parser.add_argument("--batch_size", type=int, default=2, help="prompts per step")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--steps", type=int, default=2, help="timed steps per run, after one that warms up")
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--micro_batches", type=int, nargs="+", default=[8, 4], help="TRL's to try")
    parser.add_argument("--no_continuous_batching", action="store_true", help="leave that setting of TRL's out")
    parser.add_argument("--lora_r", type=int, default=0, help="0 trains the whole model")
    parser.add_argument("--random_init", action="store_true", help="build the model from its config")
    parser.add_argument("--checkpointing", action="store_true", help="turn gradient checkpointing on")
    parsed = parser.parse_args()
    if parsed.agent and parsed.random_init:
        parser.error("--agent makes its own weights, which --random_init would replace")
    prompt_length, completion_length = (1000, 256) if parsed.agent else (350, 32)
    parsed.prompt_length = parsed.prompt_length or prompt_length
    parsed.max_completion_length = parsed.max_completion_length or completion_length
    if any(parsed.batch_size * parsed.num_generations % (parsed.ranks * size) for size in parsed.micro_batches):
        parser.error("each of --micro_batches must divide a rank's share of the step's completions")
    return parsed


def write_prompts(flags: Json, count: int, length: int) -> None:
    """The prompts differ from their first sentence on, and all have about this length, so that TRL pads nothing."""
    tokenizer, rng = load_tokenizer(request(flags).checked().model_spec), random.Random(0)
    texts = ("".join(_SENTENCE.format(*rng.sample(range(100), 3)) for _ in range(length)) for _ in range(count))
    prompts = (tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:length]) for text in texts)
    Path(flags["dataset_name"]).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def trl_settings(parsed: argparse.Namespace, flags: Json) -> dict[str, Json]:
    """What `bench.grpo_peer` needs for each micro-batch size, and for continuous batching at the first of them."""
    device = devices.describe(devices.local_device(), parsed.ranks)
    job = resolve(request(flags, parsed.ranks), device, node_size=parsed.ranks)
    completions = parsed.batch_size * parsed.num_generations // parsed.ranks

    def setting(size: int, **more: object) -> Json:
        own = {name: flags[name] for name in _SAME_IN_TRL if name in flags} | more
        own |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": completions // size}
        own |= {"max_steps": 1 + parsed.steps, "gradient_checkpointing": parsed.checkpointing}
        if trl_needs_deepspeed(job):
            config = peer_config(job.setup.deepspeed_config(), device.is_gpu)
            own["deepspeed"] = config | dict.fromkeys(BATCH_KEYS, "auto")
        else:
            own["ddp_find_unused_parameters"] = False
        return flags | {"precision": job.setup.execution.precision, "arguments": own}

    settings = {f"TRL, micro-batch {size}": setting(size) for size in parsed.micro_batches}
    if parsed.no_continuous_batching:
        return settings
    batching: Json = {"use_transformers_continuous_batching": True}
    if not device.is_gpu:  # By default, each rank would claim most of the machine's memory for its cache.
        batching |= {"transformers_continuous_batching_config": {"max_memory_percent": 0.1}}
    return settings | {"TRL, continuous batching": setting(parsed.micro_batches[0], **batching)}


def run(name: str, settings: Json, folder: Path, ranks: int) -> Json | None:
    (file := folder / "settings.json").write_text(json.dumps(settings))
    program = ("zerotune", "--config") if name == OURS else ("bench.grpo_peer",)
    if not launch(folder / f"{name.replace(' ', '_')}.log", ranks, *program, file):
        return None
    if name != OURS:
        return dict(json.loads((folder / "peer.json").read_text()))
    home = Path(settings["output_dir"])
    bench, lines = json.loads((home / "bench.json").read_text()), read_metrics(home)
    steps = {"seconds": [line["seconds"] for line in lines], "lengths": [line["completion_length"] for line in lines]}
    if "tools" in settings:
        steps |= {name: [line[name] for line in lines] for name in agent.CHECKED}
    return steps | {"peak_memory_bytes": bench["peak_memory_bytes"]}


def step_seconds(runs: list[Json]) -> np.ndarray:
    return np.array([statistics.mean(one["seconds"][1:]) for one in runs])


def table(measured: dict[str, list[Json]]) -> str:
    lines = [
        "| | Runs | Seconds per step | Completion length | Peak GiB per rank | zerotune's lead |",
        "| --- " * 6 + "|",
    ]
    for name, runs in measured.items():
        length = np.mean([one["lengths"][1:] for one in runs])
        memory = with_range(np.array([one["peak_memory_bytes"] for one in runs]) / 2**30)
        lead = np.median(step_seconds(runs)) / np.median(step_seconds(measured[OURS]))
        lines.append(
            f"| {name} | {len(runs)} | {with_range(step_seconds(runs))} | {length:.1f} | {memory} | {lead:.2f}x |"
        )
    return "\n".join(lines)


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    (folder := parsed.output_dir).mkdir(parents=True, exist_ok=True)
    shared = ("model_name", "batch_size", "num_generations", "max_completion_length", "lora_r", "random_init")
    flags: Json = {name: getattr(parsed, name) for name in shared} | {
        "dataset_name": str(folder / "prompts.jsonl"),
        "output_dir": str(folder / "zerotune"),
        "reward_funcs": f"{grpo_reward.__file__}:arbitrary",
        "gradient_checkpointing": "all" if parsed.checkpointing else "none",
        "eval_fraction": 0,
        "no_shuffle": True,
        "bench_start": 1,
        "bench_steps": parsed.steps,
    }
    prompts = (1 + parsed.steps) * parsed.batch_size
    if parsed.agent:
        tokenizer = agent.write_model(parsed.model_name, folder / "model")
        agent.write_prompts(Path(flags["dataset_name"]), tokenizer, prompts, parsed.prompt_length)
        flags["model_name"] = str(folder / "model")
        flags["tools"] = [f"{agent_tools.__file__}:{tool.__name__}" for tool in agent_tools.TOOLS]
        flags["max_tool_calling_iterations"] = agent.TURNS - 1
    else:
        write_prompts(flags, prompts, parsed.prompt_length)
    contenders, measured = {OURS: flags} | trl_settings(parsed, flags), dict[str, list[Json]]()
    for _ in range(parsed.repeats):
        for name, settings in contenders.items():
            if result := run(name, settings, folder, parsed.ranks):
                if parsed.agent:
                    agent.check_episodes(name, result)
                measured.setdefault(name, []).append(result)
                print(f"{name}: {step_seconds([result])[0]:.1f} s per step", flush=True)
        if OURS not in measured or len(measured) < 2:
            raise SystemExit(f"The comparison needs a run of {OURS} and one of TRL.")
        fastest = min(measured.keys() - {OURS}, key=lambda name: np.median(step_seconds(measured[name])))
        contenders = {name: contenders[name] for name in (OURS, fastest)}
        (folder / "results.json").write_text(json.dumps({"options": flags, "runs": measured}, indent=2))
        (folder / "results.md").write_text(table(measured) + "\n")
    print(f"\n{table(measured)}")


if __name__ == "__main__":
    main()
