"""Train every causal and image-text model type in transformers for two DPO steps, and hold it against its own forward.

`make families` runs it and rewrites docs/model-types.md. With names as arguments, it only prints their rows.
"""

import json
import re
import sys
import tempfile
import textwrap
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from peft import PeftModel

from tests.support import families, plain, tiny
from tests.support.ranks import ROOT, Launch, uncompiled_command, words

SYSTEM = "the cat sees a dog " * 14 + "\n"
"""It is long enough for a scan to share it, and for the ranks to divide it."""
ROWS = [row | {"prompt": SYSTEM * (index != 4) + row["prompt"]} for index, row in enumerate(tiny.rows("pair", 6))]
STEPS = {"batch_size": 3, "max_steps": 2, "learning_rate": 1e-3, "weight_decay": 0.0, "adam_eps": 1e-3}
SAMPLED = 4
WRONG, NOT_BUILT = "WRONG", "Not tested, because no tiny model that runs could be made from the default config"


def flags_for(folder):
    return STEPS | {
        "model_name": folder / "model",
        "tokenizer_name": folder / "model" / "tokenizer",
        "dataset_name": tiny.write_jsonl(folder / "rows.jsonl", ROWS),
        "output_dir": folder / "run",
        "no_shuffle": True,
        "eval_fraction": 0,
        "lr_scheduler": "constant",
        "warmup": 0,
        "router_loss_weight": 0,
    }


def assert_exact(folder, family, adapter=None):
    """The run's steps and its export are those of plain PyTorch on the source's own class."""
    source, run = folder / "model", folder / "run"
    model, reference = (families.load(source, family) for _ in range(2))
    if adapter:
        model, reference = (
            PeftModel.from_pretrained(one, adapter, is_trainable=True).eval() for one in (model, reference)
        )
    expected = plain.train(model, plain.dpo(source / "tokenizer", reference), ROWS, STEPS)
    plain.assert_same_steps(run, expected, tolerance=2e-3)
    if adapter:
        exported = PeftModel.from_pretrained(families.load(source, family), run / "final")
    else:
        exported = families.load(run / "final", family)
        assert_whole(run / "final", source)
    assert_same_outputs(exported, model, reference)
    return model, reference


def assert_whole(export, source):
    shapes = [{name: tensor.shape for name, tensor in plain.weights(one).items()} for one in (export, source)]
    assert shapes[0] == shapes[1], f"the export's tensors differ: {sorted(shapes[0].items() ^ shapes[1].items())[:4]}"
    configs = [json.loads((one / "config.json").read_text()) for one in (export, source)]
    assert configs[0]["architectures"] == configs[1]["architectures"]


@torch.no_grad()
def assert_same_outputs(exported, trained, untrained):
    ours, theirs, before = (
        plain.token_logps(model, list(range(250, 280)), 1) for model in (exported, trained, untrained)
    )
    assert (ours - theirs).norm() <= 0.02 * (theirs - before).norm() + 1e-5, "the export is not the trained model"


def _build(folder, family):
    families.save(folder / "model", family)
    plain.token_logps(families.load(folder / "model", family), list(range(100, 200)), 1).sum().backward()


def _stop_and_resume(folder):
    """One step, and then the other from its checkpoint. Prompts of different lengths are answered before the first."""
    prompts = tiny.write_jsonl(folder / "prompts.jsonl", tiny.rows("single", 3))
    flags = flags_for(folder) | {"kernels": "compiled", "sample_prompts": prompts, "sample_max_new_tokens": SAMPLED}
    for steps in (1, 2):
        uncompiled_command(["train", *words(**flags | {"max_steps": steps})])


@torch.no_grad()
def assert_greedy_samples(run, model, tokenizer):
    """Each of the starting model's samples is what its own forward pass continues the prompt with."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    samples = [json.loads(line) for line in (run / "samples" / "samples_epoch_0.jsonl").read_text().splitlines()]
    assert samples
    for sample in samples:
        ids = tokenizer(sample["prompt"])["input_ids"]
        for _ in range(SAMPLED):
            ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
            if ids[-1] == tokenizer.eos_token_id:
                ids.pop()
                break
        assert tokenizer.decode(ids) == sample["prompt"] + sample["response"]


def _assert_exact_with_samples(folder, family):
    _, untrained = assert_exact(folder, family)
    assert_greedy_samples(folder / "run", untrained, folder / "model" / "tokenizer")


def _in_words(error):
    if "missing from the file" in error:
        return "transformers saves its tensors under names that it does not load"
    return re.sub(r"^\w+ cannot", "it cannot", " ".join(error.split()))


def _reporting(function, *args):
    try:
        function(*args)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def _failure(function, *args):
    result = Launch(_reporting, function, *args, ranks=1).finish(600)
    return result.output[-1500:] if any(result.statuses) else None


def outcome(family):
    """The groups that the model type belongs in, and details where it needs them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if failure := _failure(_build, folder, family):
            return [NOT_BUILT], failure.strip().rpartition("\n")[2]
        environment = {"ZEROTUNE_CACHE": str(folder / "cache")}
        result = Launch(_stop_and_resume, folder, ranks=1, environment=environment).finish(600)
        output = result.output.replace(str(folder / "model"), "it")
        if "Traceback" in output or "kernel is not used" in output or result.statuses not in ([0], [2]):
            return [WRONG], output[-2500:]
        if result.statuses == [2]:
            return [f"Refused: {_in_words(output.rpartition('error: ')[2].strip())}"], ""
        if failure := _failure(_assert_exact_with_samples, folder, family):
            return [WRONG], failure
    layout = "Packed, with some modules run for each sequence" if "Computed for each" in output else "Packed"
    if padded := re.search(r"padded path .*?, because (.*)", output):
        layout = f"Padded, because {padded[1]}"
    slower = re.search(r"sampling is slower, because \w+ (.*)", output)
    return [layout, *([f"Also sampled more slowly, because it {slower[1]}"] if slower else [])], ""


def table(groups):
    order = sorted(groups, key=lambda group: (group == NOT_BUILT, group.startswith("Also"), group))
    rows = [f"| {group.rstrip('.')} | {len(groups[group])} | {', '.join(groups[group])} |" for group in order]
    head = (
        f"`make families` writes this page. For each causal and image-text model type in transformers "
        f"{transformers.__version__}, it shrinks the default config, trains the random model for two DPO steps on one "
        "ZeRO-3 rank on a CPU, with the fused kernels uncompiled and a resume between the steps, and exports it. "
        "Every type that is listed as packed or padded has the losses and "
        "gradient norms of its own forward pass in plain PyTorch, and an export with the source's tensor names and the "
        "trained outputs. Its greedy answers to three prompts are those of its own forward pass. "
        "[Models](models.md) explains the results."
    )
    lines = ["# Model types", "", textwrap.fill(head, 120), "", "| Result | Types | Names |", "| --- | --- | --- |"]
    return "\n".join([*lines, *rows, ""])


def main(names):
    groups, everything = defaultdict(list), sorted({*families.CAUSAL, *families.IMAGE_TEXT})
    with ThreadPoolExecutor(2) as pool:
        for family, (own, details) in zip(names or everything, pool.map(outcome, names or everything), strict=True):
            for group in own:
                groups[group].append(family)
            print(f"{family}: {'; '.join(own)} {details}", flush=True)
    if unexplained := [group for group in groups if group.startswith("Refused") and "cannot be loaded" in group]:
        sys.exit(f"A library's error stands in the place of a reason: {unexplained}")
    if WRONG in groups:
        sys.exit(f"A traceback or a wrong result: {', '.join(groups[WRONG])}")
    if not names:
        (ROOT / "docs" / "model-types.md").write_text(table(groups))


if __name__ == "__main__":
    from tests.model import sweep  # The ranks must be able to import the functions that they run.

    sweep.main(sys.argv[1:])
