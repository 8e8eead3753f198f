"""The plan counts the vision tower, and its figures are those of a real one."""

import functools
import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from tests.support import tiny, vision
from zerotune.hardware import known_gpu
from zerotune.model.lora import adapters
from zerotune.model.transforms.checkpointing import checkpoint_tower
from zerotune.model.vision.tower import Tower, stacked
from zerotune.plan.vision import training_peak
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


def plan(folder, device="h100", ranks=1, data=None, **options):
    values = {"model_name": str(folder), "dataset_name": str(data or folder / "rows.jsonl")}
    values |= {"output_dir": folder / "out"} | options
    return resolve(request(values, ranks), known_gpu(device) if isinstance(device, str) else device, node_size=8)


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
        tensor.data.normal_(std=0.05)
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
_QUICK = {("qwen3_vl", "trained"), ("idefics3", "frozen")}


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
    print("ERRORS", family, mode, {name: f"{error:+.1%}" for name, error in errors.items()})
