"""Every family gives its own forward's log-probs and gradients, on the fast path or by announced fallback."""

import numpy as np
import pytest
import torch

from tests.support import plain, tiny
from tests.support.ranks import train
from tests.support.transformed import transformed
from zerotune.data.example import Example
from zerotune.errors import UserError
from zerotune.model.selfcheck import probe
from zerotune.model.wrapper import ModelWithHead
from zerotune.packing.batch import collate

LEAKY = ("bloom",)


def examples():
    random = np.random.RandomState(1)

    def part(count):
        return random.randint(6, 300, count).astype(np.int32)

    system = part(14)
    return [
        Example.of(part(7), part(9), part(4)),
        Example.of(part(1), part(12)),
        Example.of(np.concatenate([system, part(3)]), part(1), part(8), part(5)),
        *(Example.of(system, part(length)) for length in (1, 2, 3, 2)),
        Example.of(system[:4], np.concatenate([system[4:], part(2)])),
    ]


def path_of(model, longest=32, **changes):
    return transformed(model, longest, checkpointed_layers=1, **changes)


def assert_equals_own_forward(model, reference, path):
    ours = ModelWithHead(model, path, ("logps",))(batch=collate(examples(), path.layout))["logps"]
    theirs = torch.cat(
        [
            plain.token_logps(reference, sequence.as_lists()[0], example.prompt_length)
            for example in examples()
            for sequence in example.sequences
        ]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for logps in (ours, theirs):
        (logps * torch.linspace(-1, 2, len(logps))).sum().backward()
    for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None), name
        assert b.grad is None or (a.grad - b.grad).norm() <= 2e-4 * b.grad.norm() + 1e-5, name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_equals_its_own_forward(family, capsys):
    model = tiny.model(family)
    path = path_of(model)
    assert ("padded path" in capsys.readouterr().err) == (not path.backends)
    if family != "falcon":  # whether it uses the attention interface depends on the version of transformers
        assert (not path.backends) == (family in LEAKY)
    assert path.chunked_head
    assert_equals_own_forward(model, tiny.model(family), path)


def test_the_probe_has_two_trees_in_any_vocabulary():
    for size in range(8, 400):
        assert [branch.depth for branch in collate(probe(size), "tree").branches].count(0) == 2, size


def test_an_unknown_change_to_the_logits_keeps_the_models_own_head():
    def bent():
        model = tiny.model()
        model.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits.clamp(max=20)))
        return model

    model = bent()
    path = path_of(model)
    assert not path.chunked_head
    assert_equals_own_forward(model, bent(), path)


def test_an_unknown_attention_keyword_is_refused(capsys):
    model = tiny.model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"horizon": 4096}), with_kwargs=True
    )
    assert not path_of(model).backends
    assert "its attention takes horizon" in capsys.readouterr().err


def test_packing_by_force_is_refused_for_a_model_that_fails():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-6 * output.cumsum(1))
    with pytest.raises(UserError, match="fails the self-check: state passes"):
        path_of(model, layouts=("packed",))


def test_a_rotary_scale_that_follows_the_batch_runs_long_examples_alone():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert [
        path_of(tiny.model(rope_parameters=dict(rope), max_position_embeddings=32), longest).runs_examples_alone
        for longest in (32, 33)
    ] == [False, True]


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "opt", "phi", "bloom", "qwen3_next"])
def test_family_trains_on_two_zero3_ranks(family, flags, files, tmp_path):
    folder = tiny.save(tmp_path / "model", family)
    output = train(
        **flags | {"model_name": folder, "dataset_name": files["pair"], "router_loss_weight": 0, "max_steps": 3}
    )
    assert output.count("padded path") == (family in LEAKY)
    expected = plain.train(plain.load(folder), plain.dpo(folder), tiny.rows("pair", 11), flags | {"max_steps": 3})
    plain.assert_same_steps(flags["output_dir"], expected, tolerance=3e-4)
