"""The count of a step's work, against figures worked out by hand, and the limits that the 8B LoRA step must keep."""

import json
import subprocess
import sys

import pytest
import torch

from bench import costs, synthetic
from tests.support.ranks import ROOT, words

aten = torch.ops.aten


def count(**flags):
    line = [sys.executable, "-m", "bench.roofline", "--json", *words(**flags)]
    ended = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    result = json.loads(ended.stdout.splitlines()[-1])
    return result | {"rows": {(row["part"], row["kind"]): row for row in result["rows"]}}


@pytest.fixture
def two_layers(tmp_path):
    synthetic.write_model(tmp_path, "8b", num_hidden_layers=2)
    return {"model_name": tmp_path / "config.json", "lora_r": 16, "ranks": 8, "batch_size": 512}


def assert_keeps_the_limits(result):
    assert 0.05 < result["added_to_base_matmuls"] <= 0.12
    assert result["bytes_gathered_in_micro_batches"] == result["synchronizations_in_micro_batches"] == 0
    assert result["synchronizations_in_optimizer_step"] > 0


@pytest.mark.slow
def test_two_layers_of_the_8b_model(two_layers):
    result = count(**two_layers)
    assert_keeps_the_limits(result)
    [tokens], rows = result["micro_batch_tokens"], result["rows"]
    assert rows["MLP projections", "matmul"]["flops"] == 2 * 3 * 4 * tokens * 4096 * 14336
    # The gate reads two tensors and writes one. Its backward pass reads three and writes two.
    assert rows["MLP gate or experts", "other"]["kernels"] == 2 * 2
    assert rows["MLP gate or experts", "other"]["bytes"] == pytest.approx(2 * 8 * tokens * 14336 * 2)
    # The loss reads the logits twice and writes their gradient.
    logits = rows["LM head", "matmul"]["flops"] / (4 * 4096) * 2
    assert 3 * logits < rows["LM head", "other"]["bytes"] < 3.4 * logits


@pytest.mark.slow
def test_the_count_sees_what_the_kernels_and_whole_weights_save(two_layers):
    result = count(**two_layers, kernels="off", shard_frozen_weights="true")
    assert result["added_to_base_matmuls"] > 0.3 and result["neither_matmul_nor_attention"] > 0.3
    assert result["bytes_gathered_in_micro_batches"] > 7 / 8 * 2 * (2 * 218e6 + 2 * 525e6)


@pytest.mark.slow
def test_fp8_matmuls_count_at_twice_the_speed(two_layers):
    row = count(**two_layers, fp8=True)["rows"]["MLP projections", "matmul"]
    assert row["flops"] / row["seconds"] == pytest.approx(2 * 0.71 * 989e12, rel=0.02)


@pytest.mark.slow
def test_the_whole_8b_lora_step():
    result = count(model_name="8b", lora_r=16, ranks=8, batch_size=512)
    assert_keeps_the_limits(result)
    assert result["neither_matmul_nor_attention"] <= 0.1


def test_bytes_and_waits_of_single_operators():
    out, left, right, ids = torch.zeros(4, 6), torch.zeros(4, 5), torch.zeros(5, 6), torch.zeros(2, dtype=torch.long)
    assert costs.bytes_moved(aten.addmm_.default, (out, left, right), {}, out) == 4 * (2 * 24 + 20 + 30)
    assert costs.bytes_moved(aten.addmm_.default, (out, left, right), {"beta": 0}, out) == 4 * (24 + 20 + 30)
    assert costs.bytes_moved(aten.mm.out, (left, right), {"out": out}, out) == 4 * (24 + 20 + 30)
    assert costs.bytes_moved(aten.add.Tensor, (out, out[0].expand(4, 6)), {}, out) == 4 * (24 + 6 + 24)
    assert costs.bytes_moved(aten.index_select.default, (out, 0, ids), {}, out[:2]) == 16 + 4 * 2 * 12
    assert costs.makes_the_host_wait(aten.index.Tensor, (out, [out > 0]), {})
    assert not costs.makes_the_host_wait(aten.index.Tensor, (out, [ids]), {})
