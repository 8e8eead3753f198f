"""The memory plan for GPUs, against rehearsals, dry runs and the examples."""

import re

import pytest
import yaml

from bench import rehearse
from tests.support import tiny
from tests.support.ranks import ROOT
from tests.support.transformed import transformed
from zerotune.engine.config import optimizer_groups, pinned_size
from zerotune.hardware import GIB
from zerotune.options.resolved import ModelSpec
from zerotune.planning import host, memory
from zerotune.planning.dry_run import dry_run


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers"), [("8b-full", 4), ("70b-qlora", 6), ("30b-moe", 3)])
def test_a_few_layers_at_true_width_need_what_the_plan_says(name, layers):
    """`make rehearse` runs all the layers."""
    result = rehearse.rehearse(rehearse.CASES[name]._replace(layers=layers))
    assert abs(result.error) <= rehearse.TOLERANCE, result


EXAMPLE_SHAPES = {
    "Qwen/Qwen2.5-1.5B": "qwen2.5-1.5b",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2.5-1.5b",
    "meta-llama/Llama-3.2-1B-Instruct": "1b",
    "meta-llama/Llama-3.1-70B-Instruct": "70b",
    "Qwen/Qwen3-30B-A3B-Base": "qwen3-30b-a3b",
}


FOR_GPUS = [path for path in sorted((ROOT / "examples").glob("*.yaml")) if "on a CPU" not in path.read_text()]


@pytest.mark.parametrize("example", FOR_GPUS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_an_example_fits_the_hardware_that_it_names_even_on_long_rows(job, inputs, example, monkeypatch):
    monkeypatch.chdir(ROOT)
    ranks, gpu = re.search(r"zerotune plan .* --ranks (\d+) --gpu (\S+)", example.read_text()).groups()
    options = yaml.safe_load(example.read_text()) | {"sample_prompts": None, "apply_chat_template": False}
    if teacher := options.get("teacher_model"):
        options["teacher_model"] = inputs(EXAMPLE_SHAPES[teacher], 800, False)["model_name"]
    if "reward_funcs" in options:
        options["columns"] = "answer=completion"
    shape, pairs = EXAMPLE_SHAPES[options["model_name"]], "objective" in options
    assert memory.fits(job(shape, int(ranks), gpu, median=800, pairs=pairs, **options).scenario)


def test_70b_qlora_fits_cards_that_cannot_hold_it_whole(job):
    scenario = job("70b", gpu="4090", lora_r=16, load_in_4bit=True, batch_size=32).scenario
    assert memory.fits(scenario) and scenario.weight_bytes > scenario.device.memory


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_dry_run_knows_whether_the_self_check_will_allow_packing(family):
    model = tiny.model(family)
    predicted = dry_run(model.config, ModelSpec(family), longest=30, measures=False)
    path = transformed(model, longest=30)
    assert (predicted.why_padded is None) == bool(path.backends)


@pytest.mark.parametrize(("shape", "ranks"), [("8b", 1), ("8b", 8), ("70b", 8)])
def test_pinned_optimizer_groups_waste_little_host_memory(job, shape, ranks):
    scenario = job(shape, ranks, deepspeed_config="zero3_offload").scenario
    groups = optimizer_groups(scenario.sizes, ranks, scenario.zero["sub_group_size"])
    assert sum(pinned_size(4 * size) for size in groups) <= 1.25 * 4 * sum(groups)
    assert host.memory_bytes(scenario) >= 20 * scenario.sizes.parameters


def test_the_disk_counts_a_save_and_host_memory_need_not_hold_one(job):
    scenario = job("8b").scenario
    assert host.memory_bytes(scenario) < host.checkpoint_bytes(scenario) == pytest.approx(89.7 * GIB, rel=0.01)
    kept = scenario.settings.saving.keep_checkpoints
    assert host.disk_bytes(scenario, 1000, 100, seconds=1e5) == (kept + 1) * host.checkpoint_bytes(scenario)
    assert host.disk_bytes(scenario, 10, 100, seconds=60) == 14 * scenario.sizes.parameters


def test_one_gpu_that_offloads_its_weights_counts_those_that_it_fetches_and_pins(job):
    from zerotune.planning import memory

    scenario = job("8b", ranks=1, gpu="4090", lora_r=16, deepspeed_config="zero3_offload_params").scenario
    needs = memory.footprint(scenario)
    assert needs.parts["weights"] == 0 and needs.parts["buffers"] > 2 * scenario.sizes.largest_parameter
    each_rounded_up = sum(1 << (2 * size - 1).bit_length() for size in scenario.sizes.tensors)
    assert each_rounded_up < needs.host < 1.1 * each_rounded_up
