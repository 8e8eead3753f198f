"""Mixtures of experts, through training, resuming and export."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support import plain, tiny
from tests.support.ranks import column, train, zerotune


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("trainable", [None, r"mlp\.gate\."])
def test_moe_trains_with_its_router_loss_and_exports_whole(flags, tmp_path, family, trainable):
    folder = tiny.save(tmp_path / "model", family, router_aux_loss_coef=0.5)
    output = train(**flags | {"model_name": folder, "trainable": trainable, "micro_batch_tokens": 30})
    model, encode = plain.load(folder), plain.encoder(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable is None or "mlp.gate." in name)
    assert f"{sum(each.numel() for each in model.parameters() if each.requires_grad):,} trainable" in output

    def loss(model, rows):
        ids = (torch.tensor([encode(row["prompt"], row["completion"])[0]]) for row in rows)
        balance = [load_balancing_loss_func(model(each, output_router_logits=True).router_logits, 4, 2) for each in ids]
        return plain.sft(folder)(model, rows) + 0.5 * torch.stack(balance).mean()

    plain.assert_same_steps(flags["output_dir"], plain.train(model, loss, tiny.rows("single", 11), flags))
    plain.assert_same_weights(plain.load(flags["output_dir"] / "final").state_dict(), model.state_dict())
    assert plain.weights(flags["output_dir"] / "final").keys() == plain.weights(folder).keys()  # the hub's layout


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_expert_parallel_equals_zero3_and_exports_every_ranks_experts(flags, config, tmp_path, family):
    """It starts without, goes on with, and ends without expert parallelism, so state crosses the layouts both ways."""
    flags |= {"model_name": tiny.save(tmp_path / "model", family, router_aux_loss_coef=0.5), "max_steps": 5}
    parallel = {
        "deepspeed_config": config(expert_parallel={"enabled": True, "autoep_size": 2}),
        "micro_batch_tokens": 30,
    }
    train(1, **flags | {"output_dir": tmp_path / "alone", "checkpoint_steps": 1})
    train(1, **flags | {"max_steps": 1})
    train(**flags | parallel | {"max_steps": 4})
    zerotune("export", tmp_path / "alone" / "step_4", tmp_path / "at_4")
    plain.assert_same_weights(plain.weights(flags["output_dir"] / "final"), plain.weights(tmp_path / "at_4"))
    train(1, **flags)
    plain.assert_same_steps(flags["output_dir"], [column(tmp_path / "alone", key) for key in ("loss", "grad_norm")])
    plain.assert_same_weights(plain.weights(flags["output_dir"] / "final"), plain.weights(tmp_path / "alone" / "final"))
    assert "divides the 1 ranks" in train(1, **flags | parallel, status=2)
