"""The oracle: plain PyTorch, one unpadded sequence at a time, through the model's own forward."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.ranks import column
from zerotune.checkpoint.shards import Reader
from zerotune.checkpoint.stored import Checkpoint, checkpoints_in
from zerotune.model.loading.load import DTYPES


def load(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def encoder(folder):
    """(prompt, answer) -> the ids of both with EOS, and the prompt's length."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(prompt, answer):
        return tokenizer(prompt + answer)["input_ids"] + [tokenizer.eos_token_id], len(tokenizer(prompt)["input_ids"])

    return encode


def token_logps(model, ids, start):
    ids = torch.tensor(ids)
    logps = model(input_ids=ids[None], use_cache=False).logits[0].float().log_softmax(-1)
    return logps[start - 1 : -1].gather(1, ids[start:, None]).squeeze(1)


def sft(folder):
    encode = encoder(folder)
    return lambda model, rows: (
        -torch.cat([token_logps(model, *encode(row["prompt"], row["completion"])) for row in rows]).mean()
    )


def pairwise(folder, formula, reference=None):
    """`formula` takes the per-token log-probs of chosen and rejected, then the reference's."""
    encode, reference = encoder(folder), reference or load(folder)

    def loss(model, rows):
        losses = []
        for row in rows:
            sides = [encode(row["prompt"], row[side]) for side in ("chosen", "rejected")]
            with torch.no_grad():
                before = [token_logps(reference, *side) for side in sides]
            losses.append(formula(*(token_logps(model, *side) for side in sides), *before))
        return torch.stack(losses).mean()

    return loss


def dpo(folder, reference=None):
    return pairwise(
        folder, lambda w, x, ref_w, ref_x: -logsigmoid(0.1 * ((w - ref_w).sum() - (x - ref_x).sum())), reference
    )


def train(model, loss_of, rows, flags):
    """In file order at a constant rate, as `flags` describe. Returns the losses and the gradient norms."""
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.dim() > 1], "weight_decay": flags["weight_decay"]},
        {"params": [each for each in trained if each.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer, size = torch.optim.AdamW(groups, lr=flags["learning_rate"], eps=flags["adam_eps"]), flags["batch_size"]
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    losses, norms = [], []
    for step in range(flags["max_steps"]):
        loss = loss_of(model, batches[step % len(batches)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def assert_same_steps(folder, expected, tolerance=1e-4):
    losses, norms = expected
    assert column(folder, "loss") == pytest.approx(losses, rel=tolerance, abs=1e-6)
    assert column(folder, "grad_norm") == pytest.approx(norms, rel=tolerance)


def assert_follows_sft(flags):
    """A run on the `files` fixture's single answers."""
    folder = flags["model_name"]
    assert_same_steps(flags["output_dir"], train(load(folder), sft(folder), tiny.rows("single", 11), flags))


def assert_follows(flags, model, loss_of, rows, tolerance=1e-4, noise=0.0):
    """Train `model` as the run was trained. The losses, the gradient norms and each tensor's update must be the run's.

    A step moves a weight by far less than its size, so only the update itself shows whether the step was right.
    A tolerance from 0.01 on is for half precision. `noise` is the size of an update that is only rounding, as that of
    a key's bias is, which has no gradient.
    """
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    initial = {name: tensor.detach().clone() for name, tensor in trained.items()}
    assert_same_steps(flags["output_dir"], train(model, loss_of, rows, flags), tolerance)

    checkpoint = Checkpoint(flags["output_dir"] / f"step_{flags['max_steps']}")
    options, final = checkpoint.state()["options"], master_weights(checkpoint.path)
    # The fp32 master weights start from the source's values. An adapter's start from rounded ones.
    precision = DTYPES[options["precision"]] if options["lora_r"] or options["load_lora_from"] else torch.float32
    ours, theirs = {}, {}
    for name, tensor in trained.items():
        ours[name] = final["model." + name.removeprefix("base_model.model.")] - initial[name].to(precision)
        theirs[name] = tensor.detach() - initial[name]
    assert_same_updates(ours, theirs, 20 * tolerance if tolerance < 0.01 else None, noise)


def master_weights(checkpoint):
    weights = {name: torch.empty(entry["shape"]) for name, entry in Checkpoint(checkpoint).state()["tensors"].items()}
    with Reader(checkpoint) as reader:
        for name, tensor in weights.items():
            reader.read_into(tensor.view(-1), name, "weight", 0)
    return weights


def last_updates(folder):
    """What a run that saved every step did to each tensor in its last one."""
    before, after = (master_weights(checkpoint.path) for checkpoint in checkpoints_in(folder)[-2:])
    return {name: after[name] - before[name] for name in after if not name.startswith("source.")}


def assert_same_updates(ours, theirs, tolerance=None, noise=0.0):
    """Without a tolerance, each update must only point the same way and be about as long, as in half precision.

    Adam magnifies the rounding error of a gradient near zero, so a tensor of a few values may then go either way.
    """
    assert ours.keys() == theirs.keys() and any(update.any() for update in theirs.values())
    for name, expected in theirs.items():
        update, expected = ours[name].flatten(), expected.flatten()
        if tolerance is not None:
            assert (update - expected).norm() <= tolerance * expected.norm() + noise, f"the update of {name}"
        elif len(expected) >= 32 and expected.any():
            cosine, ratio = torch.cosine_similarity(update, expected, dim=0, eps=1e-20), update.norm() / expected.norm()
            assert cosine > 0.7 and 0.75 < ratio < 1.33, f"the update of {name}: cosine {cosine}, ratio {ratio}"


def assert_same_weights(ours, theirs, tolerance=1e-4):
    """Each tensor, relative to its norm. A tolerance of 0 asks for the same bits."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name].float() - expected.float()).norm() <= tolerance * expected.float().norm(), name


def weights(folder):
    return {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()}
