"""The plan counts the vision tower, and its figures are those of a real one."""

import functools
import json
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from tests.support import ranks, tiny, vision
from zerotune import console
from zerotune.errors import UserError
from zerotune.hardware import GIB, known_gpu
from zerotune.model.lora import adapters
from zerotune.model.transforms.checkpointing import checkpoint_tower
from zerotune.model.vision.tower import Tower, stacked
from zerotune.planning import advice, fitting, host, memory, speed, tower_run
from zerotune.planning import vision as planned
from zerotune.planning.vision import training_peak
from zerotune.settings import request
from zerotune.training.resolve import resolve

_VIT = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
_QWEN_VIT = {"hidden_size": 128, "intermediate_size": 512, "depth": 6, "num_heads": 4}
_QWEN_PIXELS = {"size": {"shortest_edge": 128, "longest_edge": 1 << 24}}
_MID_SIZED = {
    "qwen3_vl": (_QWEN_VIT, _QWEN_PIXELS),
    "qwen3_5": (_QWEN_VIT, _QWEN_PIXELS),
    "qwen2_5_vl": (_QWEN_VIT | {"window_size": 32}, _QWEN_PIXELS),
    "gemma3": (_VIT | {"image_size": 96}, {"size": {"height": 96, "width": 96}}),
    "gemma4": (_VIT | {"head_dim": 32, "num_key_value_heads": 4, "position_embedding_size": 512}, {}),
    "mistral3": (_VIT | {"image_size": 128, "head_dim": 32}, {"size": {"longest_edge": 128}}),
    "llava": (_VIT | {"image_size": 96}, {"size": {"shortest_edge": 96}, "crop_size": 96}),
    "idefics3": (_VIT | {"image_size": 48}, {"size": {"longest_edge": 144}, "max_image_size": {"longest_edge": 48}}),
}
_SHAPES = [(40, 16), (64, 64), (128, 112)]
_UNSEEN_SHAPE = (112, 72)


def edit(file, changes, section=None):
    content = json.loads(file.read_text())
    (content[section] if section else content).update(changes)
    file.write_text(json.dumps(content))


def write(folder, family, tower, pixels, shapes):
    """A tiny language model's config with a larger tower, and rows with pictures of these shapes."""
    vision.save(folder, family)
    edit(folder / "config.json", tower, "vision_config")
    edit(folder / "preprocessor_config.json", pixels)
    rows = []
    for index, shape in enumerate(shapes):
        vision.picture(index, shape).save(folder / f"{index}.png")
        rows.append({"prompt": [vision.user("a")], "completion": [vision.assistant("b")], "images": [f"{index}.png"]})
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    return folder


def plan(folder, gib=80, rank_count=1, data=None, **options):
    values = {"model_name": str(folder), "dataset_name": str(data or folder / "rows.jsonl")}
    values |= {"output_dir": folder / "out"} | options
    return resolve(request(values, rank_count), known_gpu("h100")._replace(memory=int(gib * GIB)), node_size=8)


@pytest.fixture(scope="module")
def mid_sized(tmp_path_factory):
    return functools.cache(lambda name: write(tmp_path_factory.mktemp(name), name, *_MID_SIZED[name], _SHAPES))


def allocated(run):
    """The peak of the bytes that the allocator hands out during the call, and those that its result keeps."""
    with profile(profile_memory=True) as profiler:
        result = run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    totals = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    del result
    return int(totals.max()), int(totals[-1])


def errors_against_a_real_tower(job):
    """The plan's relative errors, for images of a size that it has not measured. A trained tower gets three."""
    sizes = job.setup.sizes.tower
    model = AutoModelForImageTextToText.from_config(job.setup.config, dtype=torch.float32).train(sizes.trains)
    adapters.mark_trainable(model, job.setup.spec)
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data.normal_(std=0.05)
        else:
            tensor.zero_()
    if not sizes.trains:
        model.requires_grad_(False)
    tower = Tower(model, torch.device("cpu"), torch.float32)
    processor = job.corpus.pipeline.encoder.images
    processed = processor.process(vision.picture(0, _UNSEEN_SHAPE))
    count = 3 if sizes.trains else 1
    pixels = stacked([processed.pixels] * count)
    cost = sizes.cost_together(processor.placeholders_in(processed), count)

    def run():
        features = tower(pixels)
        if sizes.trains:
            features.sum().backward()

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It skips the CPU's fused kernel.
        run()
    figures = {"flops": (cost.forward_flops + cost.backward_flops, counter.get_total_flops())}
    if not sizes.trains:
        figures["peak"] = (cost.transient, allocated(run)[0])
    else:  # The weights' gradients exist by now, and so do not count.
        figures["saved"] = (cost.saved + cost.features, allocated(lambda: tower(pixels))[1])
        figures["peak"] = (training_peak(cost, is_checkpointed=False), allocated(run)[0])
        checkpoint_tower(model)
        figures["checkpointed peak"] = (training_peak(cost, is_checkpointed=True), allocated(run)[0])
    return {name: estimate / measured - 1 for name, (estimate, measured) in figures.items()}


_MODES = {"frozen": {}, "trained": {"train_vision": True}, "lora": {"train_vision": True, "lora_r": 8}}
_QUICK = {("qwen3_vl", "frozen"), ("llava", "trained")}
_TOLERANCES = {"flops": 0.02, "saved": 0.02, "peak": 0.1, "checkpointed peak": 0.5}
"""How much too high an estimate may be. None may be over 2% too low."""


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(family, mode, marks=() if (family, mode) in _QUICK else pytest.mark.slow)
        for family in _MID_SIZED
        for mode in _MODES
    ],
)
def test_the_estimates_are_those_of_a_real_tower(mid_sized, family, mode):
    job = plan(mid_sized(family), precision="fp32", **_MODES[mode])
    assert job.setup.sizes.tower.probes
    assert len(job.scenario.dry_run.layers) == job.setup.sizes.layers and job.scenario.dry_run.why_padded is None
    errors = errors_against_a_real_tower(job)
    print(family, mode, {name: f"{error:+.1%}" for name, error in errors.items()})
    # LLaVA does not use the last of its six layers, which the plan counts in the backward pass all the same.
    unused = 0.22 if family == "llava" and mode != "frozen" else 0
    for name, error in errors.items():
        assert -0.02 <= error <= _TOLERANCES[name] + unused, errors


@pytest.fixture(scope="module")
def large_images(tmp_path_factory):
    """A tower of a real width, on images of a megapixel."""
    tower = {"hidden_size": 1024, "intermediate_size": 65536, "num_heads": 16, "patch_size": 16}
    folder = tmp_path_factory.mktemp("large")
    return write(folder, "qwen3_vl", tower, _QWEN_PIXELS | {"patch_size": 16}, [(1024, 1024)] * 4)


_ALL_FOUR = {"batch_size": 4, "eval_fraction": 0}


def test_a_frozen_tower_is_whole_on_each_rank_and_runs_in_the_first_epoch(large_images):
    job = plan(large_images, rank_count=2, num_train_epochs=4, lora_r=8, load_in_4bit=True, **_ALL_FOUR)
    scenario = job.scenario
    tower = job.setup.sizes.tower
    cost = tower.cost(1024)
    footprint = memory.footprint(scenario)
    assert tower.parameters == job.setup.sizes.tower_parameters and not tower.trains
    assert footprint.parts["vision tower"] == 2 * tower.parameters
    assert footprint.moment == "the vision tower" and footprint.parts["activations"] > cost.transient
    assert cost.pixels >= 2 * 3 * 1024**2 and planned.prefetched(scenario) >= 8 * cost.pixels
    assert host.memory_bytes(scenario) >= 2 * planned.prefetched(scenario)
    assert planned.step_flops(scenario, 1) == 2 * cost.forward_flops / 4
    at_best, _ = speed.step_seconds(scenario, speed.approximate_work(scenario))
    assert at_best > planned.step_flops(scenario, 1) / job.device.flops


@pytest.mark.slow
def test_a_trained_towers_activations_turn_checkpointing_on(large_images):
    options = _ALL_FOUR | {"train_vision": True, "micro_batch_tokens": 8192}
    roomy = plan(large_images, **options).scenario
    assert roomy.execution.checkpointed_layers == 0 and "vision tower" not in memory.footprint(roomy).parts
    assert memory.footprint(roomy).parts["optimizer"] > 12 * roomy.sizes.tower.parameters
    tight = plan(large_images, 0.99 * memory.footprint(roomy).peak / memory.USABLE / GIB, **options).scenario
    assert tight.execution.checkpointed_layers and memory.fits(tight)


@pytest.mark.slow
def test_a_refusal_names_the_ways_out_and_they_work(large_images):
    options = _ALL_FOUR | {"train_vision": True, "lora_r": 8}
    leanest = memory.footprint(plan(large_images, 1, **options).scenario).peak
    gib = 0.95 * leanest / memory.USABLE / GIB
    job = plan(large_images, gib, **options)
    with pytest.raises(UserError, match=r"without --train_vision.*--max_pixels \d+"):
        advice.refuse_if_too_large(job)
    [change] = [change for change in fitting.what_would_fit(job) if "--max_pixels" in change.words]
    followed = plan(large_images, gib, max_pixels=int(change.words.split()[-1]), **options).scenario
    assert memory.fits(followed)
    assert followed.data.images.largest == change.scenario.data.images.largest < job.scenario.data.images.largest
    assert followed.data.longest == change.scenario.data.longest


def test_a_tower_that_needs_its_weights_gets_a_notice(large_images, monkeypatch):
    monkeypatch.setattr(tower_run, "cost_of", lambda tower, _: next(tower.model.parameters()).sum().item())
    job = plan(large_images, **_ALL_FOUR)
    with console.collecting_notices() as notes:
        advice.before_loading(job)
    assert any("cannot run without its weights" in note for note in notes)
    assert memory.footprint(job.scenario).parts["vision tower"]


def train_and_print_flops(line):
    """metrics.jsonl does not have them."""
    from zerotune.training.step import Trainer

    own_step = Trainer.step

    def step(*args, **kwargs):
        report = own_step(*args, **kwargs)
        print(f"FLOPs: {report.flops}", flush=True)
        return report

    Trainer.step = step
    ranks.command(line)


@pytest.mark.slow
@pytest.mark.parametrize("trains_vision", [False, True])
def test_a_run_names_its_tower_and_reports_its_flops(seeing, pictures, flags, trains_vision):
    folder = seeing("qwen3_vl")
    data = pictures / "single.jsonl"
    flags |= {"model_name": folder, "dataset_name": data, "train_vision": trains_vision, "batch_size": 11}
    flags |= {"max_steps": 2}
    words = "trained" if trains_vision else "frozen"
    run = ranks.Launch(train_and_print_flops, ["train", *ranks.words(**flags)], ranks=1).finish()
    assert run.statuses == [0], run.output
    for output in (ranks.zerotune("plan", **flags), run.output):
        [line] = [line for line in output.splitlines() if "Vision tower: " in line]
        assert words in line and "not loaded" not in output

    job = plan(folder, data=data, train_vision=trains_vision, eval_fraction=0)
    images = {image for example in job.corpus.examples(job.corpus.train) for image in example.images}
    first, second = map(float, re.findall(r"FLOPs: (\S+)", run.output))
    cached = 0 if trains_vision else sum(map(job.setup.sizes.image_flops, images))
    assert job.setup.sizes.tower.probes and first - second == pytest.approx(cached)
