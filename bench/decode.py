"""Tokens per second of zerotune's sampler, against transformers' continuous batching, on a GPU if there is one.

Both sample the same requests from one model with random weights, at temperature 1, with log-probs and without a stop
token. A run's time includes its cache's allocation, its CUDA graphs' capture and the prefill, as a GRPO step's does.
"""

import argparse
import contextlib
import functools
import gc
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from bench import synthetic
from bench.results import OURS
from zerotune import console
from zerotune.attention.backends import flash_backends
from zerotune.attention.paged import PagedKernel
from zerotune.data.needs import Sampling
from zerotune.distributed import meters, patches
from zerotune.distributed.cpu_speed import PackedLinear
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.formats import Json
from zerotune.inference.continuous import ContinuousBatch
from zerotune.inference.decoding_check import choose_paged_kernel
from zerotune.inference.paged_model import PAGE_SIZES, PagedModel
from zerotune.model.path import ForwardPath
from zerotune.model.wrapper import ModelWithHead

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
"""Both engines get this budget. Without a flash kernel, transformers keeps a mask of it times the cache's slots."""
_SPARE_ROOM = 1.25
"""transformers admits no new request while less than its safety margin of the cache is free."""
_WARM_UP_TOKENS_ON_A_CPU = 2


class Workload(NamedTuple):
    """Each prompt has a group of completions, all of the same length."""

    prompts: list[list[int]]
    generations: int
    new_tokens: int

    @property
    def requests(self) -> int:
        return len(self.prompts) * self.generations

    def pages(self, page_size: int) -> int:
        """With this many, no request ever waits for room."""
        return self.requests * (math.ceil((len(self.prompts[0]) + self.new_tokens) / page_size) + 1)


Engine = Callable[[Workload], list[list[int]]]
"""It returns the completions."""


class Ours:
    """The paged sampler, with the kernel that a run's start-up check would choose."""

    def __init__(self, model: PreTrainedModel) -> None:
        backends = (*flash_backends(model.device, model.dtype), "sdpa", "eager")
        self.wrapper = ModelWithHead(model, ForwardPath("sdpa", backends), outputs=())
        self.uses_graphs = model.device.type == "cuda"
        kernel, self.uses_graphs = choose_paged_kernel(self.wrapper, self._paged)
        if not kernel:
            raise SystemExit("No paged kernel gives this model's own logits.")
        self.kernel: PagedKernel = kernel

    def _paged(self, kernel: PagedKernel, sampling: Sampling, vocabulary: int | None = None) -> PagedModel:
        wrapper = self.wrapper
        return PagedModel(wrapper.model, wrapper.path.backends, kernel, sampling, vocabulary, self.uses_graphs)

    def __call__(self, work: Workload) -> list[list[int]]:
        paged = self._paged(self.kernel, Sampling(work.generations, work.new_tokens))
        page_size = paged.pool.page_size
        budget = _PREFILL_TOKENS[paged.device.type]
        engine = ContinuousBatch(paged, StopRule([]), work.pages(page_size) * page_size, budget)
        for key in range(work.requests):
            engine.submit(key, TurnRequest(work.prompts[key // work.generations], key, work.new_tokens))
        completions = []
        with contextlib.ExitStack() as stack:
            if paged.device.type == "cpu":
                stack.enter_context(patches.linear_replaced(PackedLinear()))
            while engine.has_work:
                completions += [completion.ids for _, completion in engine.advance()]
        self.uses_graphs = paged.uses_graphs
        return completions


def with_transformers(wrapper: ModelWithHead, forks: bool, work: Workload) -> list[list[int]]:
    """With `forks`, a group is one request with several sequences. Otherwise each is a request, as TRL sends them."""
    prompts = work.prompts
    if not forks:
        prompts = [prompt for prompt in prompts for _ in range(work.generations)]
    generation = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=work.new_tokens,
        eos_token_id=-1,
        num_return_sequences=work.generations if forks else 1,
    )
    batching = ContinuousBatchingConfig(return_logprobs=True, seed=0)
    with wrapper.own_attention() as model:
        batching.max_batch_tokens = _PREFILL_TOKENS[model.device.type]
        if model.device.type == "cpu":  # By default, it would spend its time on a cache of most of the host's memory.
            batching.page_size = PAGE_SIZES["cpu"]
            batching.num_blocks = math.ceil(_SPARE_ROOM * work.pages(batching.page_size))
        outputs = model.generate_batch(prompts, generation, batching, progress_bar=False)
    return [output.generated_tokens for output in outputs.values()]


def seconds_of(name: str, engine: Engine, work: Workload, device: torch.device) -> float:
    """The time of one run, which must return every token."""
    gc.collect()
    torch.cuda.empty_cache()  # transformers sizes its cache by the free memory.
    meters.synchronize(device)
    start = time.perf_counter()
    completions = engine(work)
    seconds = time.perf_counter() - start
    if list(map(len, completions)) != [work.new_tokens] * work.requests:
        raise SystemExit(f"{name} has not returned {work.requests} completions of {work.new_tokens} tokens.")
    return seconds


def table(results: Json) -> str:
    graphs = "with" if results["uses_graphs"] else "without"
    lines = [
        f"{results['tokens']:,} sampled tokens. {OURS} ran the {results['kernel']} kernel, {graphs} CUDA graphs.",
        "",
        "| | Runs | Median seconds | Tokens per second | zerotune's lead |",
        "| --- " * 5 + "|",
    ]
    speeds = results["tokens_per_second"]
    for name, seconds in results["run_seconds"].items():
        lead = speeds[OURS] / speeds[name]
        median = statistics.median(seconds)
        lines.append(f"| {name} | {len(seconds)} | {median:.2f} | {speeds[name]:,.1f} | {lead:.2f}x |")
    return "\n".join(lines)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id, a folder or a shape such as 8b"
    )
    parser.add_argument("--output_dir", type=Path, default=Path("runs/decode"), help="for results.md and .json")
    parser.add_argument("--prompts", type=int, default=2, help="different prompts")
    parser.add_argument("--num_generations", type=int, default=8, help="completions per prompt")
    parser.add_argument("--prompt_length", type=int, default=350, help="tokens")
    parser.add_argument("--new_tokens", type=int, default=64, help="tokens per completion")
    parser.add_argument("--repeats", type=int, default=3, help="rounds, after one that warms up")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    parsed.output_dir.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(synthetic.config_of(parsed.model_name), dtype=dtype).eval()
    rng = random.Random(0)
    token_ids = range(model.config.get_text_config().vocab_size)
    prompts = [rng.choices(token_ids, k=parsed.prompt_length) for _ in range(parsed.prompts)]
    work = Workload(prompts, parsed.num_generations, parsed.new_tokens)
    # A GPU compiles kernels for the size of the cache, so it warms up on the whole workload.
    warm_up = work if device.type == "cuda" else Workload(prompts[:1], 2, _WARM_UP_TOKENS_ON_A_CPU)

    ours = Ours(model)
    engines: dict[str, Engine] = {
        OURS: ours,
        "transformers, a request per group": functools.partial(with_transformers, ours.wrapper, True),
        "transformers, a request per completion": functools.partial(with_transformers, ours.wrapper, False),
    }
    tokens = work.requests * work.new_tokens
    results: Json = {"kernel": ours.kernel, "tokens": tokens, "run_seconds": {}, "tokens_per_second": {}}
    for repeat in range(parsed.repeats):
        for name, engine in engines.items():
            if not repeat:
                seconds_of(name, engine, warm_up, device)
            runs = results["run_seconds"].setdefault(name, [])
            runs.append(seconds_of(name, engine, work, device))
            results["tokens_per_second"][name] = tokens / statistics.median(runs)
            results["uses_graphs"] = ours.uses_graphs
            # The files are written after every run, so that a later failure loses nothing.
            (parsed.output_dir / "results.md").write_text(table(results) + "\n")
            (parsed.output_dir / "results.json").write_text(json.dumps(results, indent=2))
    print(table(results))


if __name__ == "__main__":
    main()
