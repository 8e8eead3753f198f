"""What is chosen for the user, and what is advised."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.ranks import zerotune
from zerotune import console
from zerotune.checkpoint.past import Past
from zerotune.errors import UserError
from zerotune.hardware import known_gpu
from zerotune.migration.records import upgraded
from zerotune.packing.balance import balance
from zerotune.packing.split import Division
from zerotune.packing.work import ExampleWork
from zerotune.planning import advice, host, memory, speed
from zerotune.planning.data_sizes import DataSizes
from zerotune.planning.fitting import what_would_fit
from zerotune.planning.tuning import Choice, Trial, Tuner
from zerotune.settings import request
from zerotune.training.resolve import resolve

FIRST_RELEASE_RUN = Path(__file__).parents[1] / "checkpoint/fixtures/ecbaaa1/text/run/run.json"


def notices(job):
    with console.collecting_notices() as notes:
        advice.before_loading(job)
    return "\n".join(notes)


def test_the_default_command_says_that_it_idles_and_names_a_batch_size_that_does_not(job):
    default = job("8b", median=50)
    assert (default.order.batch_size, default.setup.execution.checkpointed_layers) == (8, 0)
    size = re.search(r"mostly idle. --batch_size (\d+) would", notices(default))[1]
    assert "idle" not in notices(job("8b", median=50, batch_size=int(size)))


@pytest.mark.parametrize(
    ("shape", "ranks", "gpu"), [("8b", 8, "h100"), ("8b", 8, "l40s"), ("qwen3-30b-a3b", 16, "h100")]
)
def test_auto_is_the_fastest_that_fits(job, shape, ranks, gpu):
    chosen = job(shape, ranks, gpu, batch_size=64 * ranks).scenario
    others = [
        chosen.with_execution(token_budget=budget, checkpointed_layers=count)
        for budget in (2048, 4096, 8192, 16384)
        for count in range(0, chosen.sizes.layers + 1, 4)
    ]
    assert memory.fits(chosen) and not all(map(memory.fits, others))
    assert speed.tokens_per_second(chosen) >= max(map(speed.tokens_per_second, filter(memory.fits, others)))


def advised(job):
    return [change.words for change in what_would_fit(job)]


@pytest.mark.slow
def test_everything_advised_fits_and_nothing_advised_is_already_so(job):
    ways = advised(job("70b", ranks=4, lora_r=16, gpu="l40s", batch_size=32))
    assert "--load_in_4bit" in ways and "on 8 ranks" in ways
    assert not any("--lora_r" in way or "--max_length" in way for way in ways)
    assert memory.fits(job("70b", ranks=4, lora_r=16, gpu="l40s", batch_size=32, load_in_4bit=True).scenario)


@pytest.mark.slow
def test_a_lower_max_length_is_advised_where_it_fits(inputs, tmp_path):
    def long(**options):
        values = inputs("8b") | {"dataset_name": str(tmp_path / "long.json"), "lora_r": 16} | options
        values["activation_offloading"] = False
        return resolve(request(values, 1), known_gpu("4090"), node_size=8)

    (tmp_path / "long.json").write_text(json.dumps([{"prompt": "a ", "completion": "b " * 30_000}]))
    (limit,) = (int(way.split()[1]) for way in advised(long(max_length=32768)) if way.startswith("--max_length"))
    assert memory.fits(long(max_length=limit).scenario) and not memory.fits(long(max_length=2 * limit).scenario)


def test_no_advice_drops_rows_or_leaves_ranks_idle(inputs, tmp_path):
    (tmp_path / "long.json").write_text(json.dumps([{"prompt": "a " * 20_000, "completion": "b"}]))
    values = inputs("8b") | {"dataset_name": str(tmp_path / "long.json"), "max_length": 1 << 17, "batch_size": 1}
    values["sequence_parallel"] = 1
    ways = advised(resolve(request(values, 1), known_gpu("h100"), node_size=8))
    on_more_ranks = [re.search(r"on (\d+) ranks(.*)", way).groups() for way in ways if "ranks" in way]
    assert on_more_ranks and all(rest == f" with --batch_size {count}" for count, rest in on_more_ranks)
    assert not [way for way in ways if "--max_length" in way]


def test_qlora_of_a_30b_moe_fits_one_gpu(job):
    def peak(**options):
        return memory.footprint(job("qwen3-30b-a3b", ranks=1, lora_r=16, load_in_4bit=True, **options).scenario).peak

    assert peak(gpu="4090", lora_targets=["q_proj", "k_proj", "v_proj", "o_proj"]) < 24 * 2**30
    assert peak(gpu="a100-40gb") < 40 * 2**30


def test_4_bits_are_said_to_miss_fused_experts_under_the_first_releases_rules(job):
    past = Past(Path("."), upgraded(json.loads(FIRST_RELEASE_RUN.read_text())) | {"token_rules": None})
    experts = job("qwen3-30b-a3b", ranks=1, gpu="4090", past=past, lora_r=16, load_in_4bit=True)
    assert "quantizes only 3% of this model's weights" in notices(experts)
    assert "quantizes only" not in notices(job("qwen3-30b-a3b", lora_r=16, load_in_4bit=True))


def test_advice_to_offload_comes_with_the_host_memory_that_it_needs(job, inputs, tmp_path):
    needed = console.size(host.memory_bytes(job("8b", ranks=1, gpu="4090", deepspeed_config="zero3_offload").scenario))
    output = zerotune("plan", gpu="rtx4090", output_dir=tmp_path, **inputs("8b"))
    assert re.search(f"--deepspeed_config zero3_offload +{needed}", output) and output.count("What would fit") == 1
    too_large = job("8b", ranks=1, gpu="4090")
    with console.collecting_notices() as notes:
        advice.about_device_memory(too_large, what_would_fit(too_large))
    assert f"zero3_offload, with {needed} of host memory" in notes[0]


def test_the_plan_has_rates_hours_and_the_runs_notices(inputs, tmp_path):
    output = zerotune("plan", "--ranks", 8, gpu="b200", json=True, output_dir=tmp_path, **inputs("8b", 50))
    plan = json.loads(output.splitlines()[-1])
    (fastest, slowest), (low, high) = plan["seconds"], plan["tokens_per_second"]
    assert (low * slowest, high * fastest) == pytest.approx([plan["tokens"]] * 2)
    assert plan["gpu_hours"] == pytest.approx([8 * fastest / 3600, 8 * slowest / 3600])
    assert any("mostly idle" in note for note in plan["notes"]) and plan["layout"] == "packed"


def test_the_plan_says_when_a_model_will_be_padded(flags, tmp_path):
    output = zerotune("plan", gpu="h100", **flags | {"model_name": tiny.save(tmp_path / "model", "bloom")})
    assert "bf16, padded" in output and "note: BloomForCausalLM" in output


def test_the_plan_packs_a_hybrid_measures_its_layers_and_names_its_kernels(flags, tmp_path):
    output = zerotune("plan", gpu="h100", **flags | {"model_name": tiny.save(tmp_path / "model", "qwen3_next")})
    assert "bf16, packed" in output and "gradient checkpointing on 0 of 2" in output
    assert "pip install causal-conv1d flash-linear-attention" in output


def test_bf16_is_refused_on_a_card_that_would_emulate_it(job):
    assert job("1b", gpu="t4").setup.execution.precision == "fp16"
    with pytest.raises(UserError, match="t4 has no bf16"):
        job("1b", gpu="t4", precision="bf16")


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GeForce RTX 5090", "5090"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_card_is_known_by_its_drivers_name(name, known):
    assert getattr(known_gpu(name), "name", None) == known


@given(st.lists(st.integers(2, 500), min_size=1, max_size=40), st.integers(50, 2000), st.integers(1, 8))
@example([2, 2, 97], 50, 1)
def test_the_estimated_micro_batch_is_near_the_packed_one(lengths, budget, ranks):
    sizes = np.array(lengths)
    load = DataSizes(sizes, sizes, np.ones_like(sizes), np.array([0]), max(lengths), 1.0, len(lengths))
    rounds = balance([ExampleWork(length, length, order=index) for index, length in enumerate(lengths)], ranks, budget)
    largest = max(bin.tokens for bins in rounds for bin in bins)
    assert abs(load.micro_batch(budget, ranks, None) - largest) <= max(lengths)
    assert load.share(budget, ranks, None, Division()).micro_batches <= len(rounds)


@pytest.mark.parametrize(
    ("speeds", "is_faster"),
    [([102, 100], False), ([120, 100], True), ([106, 100, 100, 101], False), ([106, 100, 99, 104], True)],
)
def test_tune_repeats_both_trials_before_it_trusts_a_small_gain(job, tmp_path, speeds, is_faster):
    """The speeds are of the new settings, the best so far, the best again and the new again."""

    class Scripted(Tuner):
        def _run(self, choice):
            return Trial(choice, (speeds.pop(0),))

    best = Choice(2048, 0, 3)
    assert Scripted(job("1b"), {}, tmp_path, {}).is_faster(replace(best, stage=2), than=best) == is_faster
    assert not speeds


def test_tune_finds_the_fastest_setting_on_every_axis(job, tmp_path):
    class Scripted(Tuner):
        def _run(self, choice):
            gains = (choice.checkpointed == 0, choice.stage == 2, choice.budget == 4096, choice.buckets == 4)
            return Trial(choice, (100 * 1.5 ** sum(gains),))

    start = job("1b", batch_size=256, micro_batch_tokens=2048, gradient_checkpointing="all")
    assert Scripted(start, {}, tmp_path, {}).search().choice == Choice(4096, 0, 2, 4.0)


@pytest.mark.parametrize(
    ("shape", "ranks", "gpu", "options", "stage"),
    [
        ("8b", 8, "h100", {}, 1),
        ("8b", 8, "h100", {"shard_frozen_weights": True}, 3),
        ("70b", 8, "h100", {}, 3),
        ("70b", 8, "h100", {"load_in_4bit": True}, 1),
        ("8b", 8, "h100", {"deepspeed_config": "zero3_offload_params"}, 3),
    ],
)
@pytest.mark.slow
def test_a_frozen_base_is_sharded_only_if_it_does_not_fit(job, shape, ranks, gpu, options, stage):
    scenario = job(shape, ranks, gpu, lora_r=16, batch_size=64, **options).scenario
    assert memory.fits(scenario) and scenario.zero["stage"] == stage
    assert (speed.traffic(scenario, 1) > scenario.weight_bytes / 2) == (stage == 3)


def test_without_a_kernel_that_the_plan_counted_on_more_layers_are_checkpointed(job):
    setup = job("8b", 1, lora_r=16, batch_size=64, micro_batch_tokens=10000).setup
    counts = [setup.layers_to_checkpoint(setup.execution.kernels - lost) for lost in (set(), {"fused-layers"})]
    assert setup.execution.checkpointed_layers == counts[0] < counts[1]


def test_a_teacher_that_does_not_fit_is_sharded_while_the_students_base_stays_whole(job, inputs):
    chosen = job("8b", lora_r=16, teacher_model=inputs("70b")["model_name"])
    stages = [
        one.deepspeed_config()["zero_optimization"]["stage"] for one in (chosen.setup, chosen.setup.for_another_model())
    ]
    assert stages == [1, 3] and memory.fits(chosen.scenario)


@pytest.mark.slow
def test_whole_weights_that_do_not_fit_get_the_advice_to_shard_them(job):
    assert "--shard_frozen_weights true" in advised(job("70b", lora_r=16, shard_frozen_weights=False))


@pytest.mark.parametrize(
    ("gpu", "options", "message"),
    [("a100", {}, "the a100 has no fp8"), ("h100", {"precision": "fp16"}, "--fp8 works with bf16")],
)
def test_fp8_is_refused_where_it_cannot_run(job, gpu, options, message):
    with pytest.raises(UserError, match=message):
        job("1b", gpu=gpu, fp8=True, **options)


@pytest.mark.slow
def test_experts_that_are_launched_one_by_one_are_counted_and_named(job):
    looping, grouped = (job("qwen3-30b-a3b", 1, gpu, median=50, lora_r=16) for gpu in ("a100", "h100"))
    assert "768 matmuls per pass" in notices(looping) and "grouped matmul" not in notices(grouped)
    with_kernel = replace(looping.scenario, device=looping.device._replace(capability=(9, 0)))
    assert speed.tokens_per_second(looping.scenario) < 0.5 * speed.tokens_per_second(with_kernel)
