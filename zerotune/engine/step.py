"""One optimizer step, and one evaluation: the places where terms are divided by their counts."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import xxhash

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import Step
from zerotune.engine import meters
from zerotune.engine.runner import MicroBatch, Runner
from zerotune.errors import ZerotuneError
from zerotune.hooks.base import StepReport
from zerotune.objectives.base import Objective, Term, Terms


class Dealt(NamedTuple):
    step: Step
    examples: list[Example]
    micro_batches: list[MicroBatch]


def dealt_ahead(steps: Iterator[Step], corpus: Corpus, runner: Runner) -> Iterator[Dealt]:
    """Each step is read and packed on another thread, while the one before it trains."""

    def deal() -> Dealt | None:
        if (step := next(steps, None)) is None:
            return None
        examples = corpus.examples(step.keys)
        return Dealt(step, examples, runner.deal(examples, runner.budget, runner.cap))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(deal)
        while True:
            with torch.profiler.record_function(meters.WAITING_FOR_DATA):
                if (dealt := coming.result()) is None:
                    return
            coming = pool.submit(deal)
            yield dealt


def _shares(terms: Terms) -> dict[str, torch.Tensor]:
    """Each term's part of its mean over the step, and with `loss` their weighted sum."""
    shares = {name: term.total.double() / term.over for name, term in terms.items() if term.over}
    loss = sum(terms[name].weight * share for name, share in shares.items() if terms[name].weight)
    return shares | {"loss": torch.as_tensor(loss)}


def _summed(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(["loss", *(name for part in parts for name in part)])
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}


def _on_host(shares: dict[str, torch.Tensor]) -> dict[str, float]:
    return dict(zip(shares, torch.stack(list(shares.values())).tolist(), strict=True))


class _Outcome(NamedTuple):
    """One rank's part of a step."""

    shares: list[tuple[list[int], dict[str, float]]]
    seconds: float
    phases: dict[str, float]
    memory: meters.Memory
    computed_tokens: int


def _non_finite(dealt: Dealt, what: str, indices: Sequence[int]) -> ZerotuneError:
    rows = console.some([dealt.examples[index].origin for index in indices[:16]], len(indices))
    error = ZerotuneError(
        f"the {what} is not finite at step {dealt.step.number}, on {rows}. This step was not saved. "
        "Look at those rows with `zerotune preview`, or lower --learning_rate. "
        "If you mend or remove them, --allow_changed_data resumes from the last checkpoint."
    )
    error.on_all_ranks = True
    return error


def train_step(
    runner: Runner,
    objective: Objective,
    dealt: Dealt,
    rate: float,
    seed: int,
    before_update: Callable[[], None] = lambda: None,
) -> StepReport:
    """`before_update` is called at the last moment at which the weights are still those of the step before."""
    engine, ranks, examples = runner.engine, runner.ranks, dealt.examples
    started, phase = time.perf_counter(), meters.Phases(ranks.device)
    # Dropout is a function of the step, so a resumed run has no random state to restore.
    torch.manual_seed(xxhash.xxh3_64_intdigest(f"{dealt.step.number} {ranks.index}".encode(), seed))
    with phase("data"):
        micro_batches = [micro._replace(batch=micro.batch.to(ranks.device)) for micro in dealt.micro_batches]
    with phase("forward"):
        loss_of = objective.begin(examples, runner.measure)
    runner.scorer.set_mode(training=True, dropout=objective.dropout)

    def accumulate(micro: MicroBatch) -> dict[str, torch.Tensor]:
        """This is a function so that the micro-batch's graph is freed before the next one is built."""
        with phase("forward"):
            scores, parts = runner.forward(micro), {}
            # Every output takes part, a filler's too, or the ranks' backward passes would differ and hang.
            loss = sum(output.sum() * 0.0 for output in scores.outputs.values())
            if micro.indices:
                terms = loss_of(scores)
                if "router_loss" in scores.outputs:
                    terms["router_loss"] = Term(scores["router_loss"], len(examples), runner.scorer.router_weight)
                parts = _shares(terms)
                loss = loss + parts["loss"].float()
        with phase("backward"):
            engine.backward(loss * ranks.count, scale_wrt_gas=False)  # DeepSpeed averages over the ranks
        return {name: part.detach() for name, part in parts.items()}

    shares = [(micro.indices, accumulate(micro)) for micro in micro_batches]
    before_update()
    with phase("optimizer"):
        for group in engine.optimizer.optimizer.param_groups:
            group["lr"] = rate
        engine.step()

    # The losses are read only now, so that the host can queue one micro-batch while the device runs another.
    meters.synchronize(ranks.device)
    on_host = [(indices, _on_host(parts)) for indices, parts in shares if indices]
    computed = sum(micro.batch.input_ids.numel() for micro in micro_batches)
    outcomes = ranks.gather(
        _Outcome(on_host, time.perf_counter() - started, phase.seconds(), meters.memory(ranks.device), computed)
    )
    everyone = [share for outcome in outcomes for share in outcome.shares]
    if faulty := [index for indices, parts in everyone if not math.isfinite(parts["loss"]) for index in indices]:
        raise _non_finite(dealt, "loss", sorted(faulty))
    norm = float(engine.get_global_grad_norm()) if engine.was_step_applied() else None
    if not engine.fp16_enabled() and (norm is None or not 0 <= norm < math.inf):  # fp16 skips such a step by design
        raise _non_finite(dealt, "gradient", range(len(examples)))
    slowest = max(outcomes, key=lambda outcome: outcome.seconds)
    return StepReport(
        step=dealt.step.number,
        epoch=dealt.step.epoch,
        samples_seen=dealt.step.samples_seen,
        metrics=_summed([parts for _, parts in everyone]),
        grad_norm=norm,
        lr=rate,
        samples=len(examples),
        tokens=sum(example.tokens for example in examples),
        computed_tokens=sum(outcome.computed_tokens for outcome in outcomes),
        flops=sum(map(runner.shape.flops, examples)),
        seconds=slowest.seconds,
        phase_seconds=slowest.phases,
        peak_memory=max(outcome.memory.peak for outcome in outcomes),
        reserved_memory=max(outcome.memory.reserved for outcome in outcomes),
        allocator_retries=max(outcome.memory.allocator_retries for outcome in outcomes),
    )


def evaluate(runner: Runner, objective: Objective, examples: Sequence[Example], cap: int) -> dict[str, float]:
    """The held-out examples as one large step, so that each counts once whatever the number of ranks."""
    loss_of = objective.begin(examples, runner.measure)
    shares = [
        _shares(loss_of(scores))
        for block in runner.blocks(len(examples))
        for _, scores in runner.scored(examples[block], cap)
    ]
    mine = _summed([_on_host(each) for each in shares])
    return {f"eval_{name}": value for name, value in _summed(runner.ranks.gather(mine)).items()}
