"""What the plan chooses for long examples, for Llama 3.1 8B on H100s."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bench import rehearse, what_fits
from tests.objectives import rewards
from zerotune import console
from zerotune.errors import UserError
from zerotune.hardware import GIB, known_gpu
from zerotune.planning import advice, host, long_context, memory
from zerotune.planning.choices import choose_execution
from zerotune.planning.data_sizes import DataSizes
from zerotune.planning.fitting import what_would_fit
from zerotune.settings import request
from zerotune.training.resolve import resolve

K = 1024


@pytest.fixture(scope="module")
def planned(inputs, tmp_path_factory):
    """Plans for one step of examples of these lengths. The model is measured once, and no long text is tokenized."""
    values = inputs("8b") | {"output_dir": tmp_path_factory.mktemp("run")}
    jobs = {
        uses_lora: resolve(request(values | {"lora_r": 16 * uses_lora}, 1), known_gpu("h100"), node_size=8)
        for uses_lora in (False, True)
    }

    def plan(lengths, ranks=1, uses_lora=True, host_memory=None, **options):
        job = jobs[uses_lora]
        asked = job.scenario.with_options(**options)
        device = asked.device._replace(host_memory=host_memory)
        scenario = replace(asked, settings=replace(asked.settings, ranks=ranks), device=device)
        return replace(job, scenario=what_fits.with_lengths(scenario, lengths))

    return plan


def measures(job):
    execution = job.scenario.execution
    return bool(execution.mlp_tile_tokens), execution.offloaded_above is not None, execution.ranks_per_row


@pytest.mark.parametrize(
    ("lengths", "ranks", "uses_lora", "expected"),
    [
        ([32 * K], 1, True, (False, False, 1)),
        ([128 * K], 1, True, (True, False, 1)),
        ([512 * K], 1, True, (True, True, 1)),
        ([1024 * K], 8, False, (True, False, 8)),
        ([2048 * K], 8, False, (True, True, 8)),
        ([4 * K] * 8, 8, False, (False, False, 1)),
        ([32 * K], 8, False, (False, False, 8)),
    ],
)
def test_the_cheapest_measures_that_fit(planned, lengths, ranks, uses_lora, expected):
    job = planned(lengths, ranks, uses_lora)
    assert memory.fits(job.scenario) and measures(job) == expected
    assert len(long_context.in_words(job.scenario)) == sum(expected[:2]) + (expected[2] > 1)


def test_shorter_rows_of_the_same_run_are_not_offloaded(planned):
    execution = planned([500] * 30 + [100 * K, 200 * K, 400 * K]).scenario.execution
    assert execution.offloaded_above == 100 * K and execution.mlp_tile_tokens >= execution.token_budget


def test_host_memory_is_counted_and_a_node_without_it_divides_rows_or_is_refused(planned):
    job = planned([512 * K], host_memory=100 * GIB)
    assert host.memory_bytes(job.scenario) == (31 * 4 + 3) * GIB
    assert "124.00 GiB of host memory" in long_context.in_words(job.scenario)[1]
    with pytest.raises(UserError, match=r"127.00 GiB of host memory per node. This one has 100.00 GiB"):
        advice.refuse_if_too_large(job)
    _, offloads, ranks_per_row = measures(planned([256 * K] * 8, ranks=8, host_memory=100 * GIB))
    assert not offloads and ranks_per_row > 1


def test_what_would_fit_names_more_ranks_and_what_the_user_has_turned_off(planned):
    advised = [change.words for change in what_would_fit(planned([512 * K], activation_offloading="false"))]
    assert advised[:2] == ["on 4 ranks", "without --activation_offloading"]


def test_a_group_of_completions_keeps_its_long_prompt_in_one_micro_batch(planned):
    prompt, completion = 200 * K, 4 * K
    length, width = np.array([prompt + 8 * completion]), np.array([prompt + completion])
    data = DataSizes(length, width, np.array([8]), np.array([0]), length[0], 0.1, 1, longest_part=width[0])
    scenario = choose_execution(replace(planned([K]).scenario, data=data))
    assert memory.fits(scenario) and scenario.budget >= length[0]


def test_a_prompt_too_long_for_the_sampler_is_advised_a_server(inputs, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a " * 120_000}))
    values = inputs("8b") | {"dataset_name": str(tmp_path / "long.jsonl"), "reward_funcs": f"{rewards.__file__}:parity"}
    values |= {"max_length": 128 * K, "lora_r": 16, "batch_size": 1, "output_dir": tmp_path}
    on_h100 = resolve(request(values, 1), known_gpu("h100"), node_size=8)
    assert memory.fits(on_h100.scenario) and on_h100.scenario.budget >= on_h100.scenario.data.longest
    smaller = choose_execution(replace(on_h100.scenario, device=known_gpu("a100-40gb")._replace(memory=35 * GIB)))
    assert "--sampler_url URL" in [change.words for change in what_would_fit(replace(on_h100, scenario=smaller))]


def test_offloading_without_checkpointing_is_said_to_do_nothing(planned):
    job = planned([500] * 8, activation_offloading=True, gradient_checkpointing="none")
    with console.collecting_notices() as notes:
        advice.before_loading(replace(job, setup=replace(job.setup, execution=job.scenario.execution)))
    assert "--activation_offloading has no effect" in "".join(notes) and not long_context.in_words(job.scenario)


def test_a_long_eval_example_is_planned_for_too(planned):
    short = planned([500] * 8).scenario
    scenario = choose_execution(replace(short, data=replace(short.data, longest_in_evaluation=800 * K)))
    assert memory.fits(scenario) and not memory.fits(scenario.with_execution(mlp_tile_tokens=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["8b-lora-512k", "8b-full-3m"])
def test_a_few_layers_at_true_width_need_what_the_plan_says(name):
    """`make rehearse` runs all the layers."""
    case = rehearse.CASES[name]
    options = case.options | {"mlp_tile_tokens": 16384, "activation_offloading": True}
    result = rehearse.rehearse(case._replace(layers=4, options=options))
    assert abs(result.error) <= rehearse.LONG_TOLERANCE and result.host == result.planned_host > 0, result
