"""The fused kernels."""

import shutil

import pytest
import torch

from tests.support import families, plain, tiny
from tests.support.ranks import Launch, command, words
from zerotune.model.kernels import _Fuser


def counting_graphs(line):
    from torch._dynamo.utils import counters

    from zerotune.hooks.base import Hooks
    from zerotune.model import kernels

    def counted_norm(*args, fused=kernels.rms_norm):
        counters["norm"]["calls"] += 1
        return fused(*args)

    def before_step(_, step):
        print("graphs before step", step, counters["stats"]["unique_graphs"])
        print("norms before step", step, counters["norm"]["calls"])

    Hooks.before_step, kernels.rms_norm = before_step, counted_norm
    command(line)


def counts(output, what):
    return [int(line.split()[-1]) for line in output.splitlines() if line.startswith(f"{what} before")]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_compiled_kernels_change_nothing_and_new_lengths_compile_nothing(flags):
    result = Launch(counting_graphs, words(**flags, kernels="compiled"), ranks=1).finish(600)
    assert result.statuses == [0], result.output
    assert "Fused kernels: LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb" in result.output
    plain.assert_follows_sft(flags)
    _, after_first, *later = counts(result.output, "graphs")
    assert set(later) == {after_first}
    norms = counts(result.output, "norms")
    assert norms == sorted(set(norms)), "the fused norm must run in every step"


def test_a_module_that_only_looks_alike_is_left_alone():
    fuser, layer = _Fuser(torch.device("cpu"), torch.float32), tiny.model("cohere").model.layers[0]
    with torch.compiler.set_stance("force_eager"):
        assert fuser.mlp_agrees(layer.mlp)
        assert not fuser.norm_agrees(layer.input_layernorm)  # it subtracts the mean


def fused_and_own_outputs_are_equal(folder, family):
    from zerotune.model import kernels

    model, ids = families.load(families.save(folder, family), family), list(range(100, 120))
    own = plain.token_logps(model, ids, 1)
    with torch.compiler.set_stance("force_eager"):
        kernels.fuse(model, torch.device("cpu"), torch.float32)
        torch.testing.assert_close(plain.token_logps(model, ids, 1), own)


@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid", "falcon_h1", "qwen3_5", "gemma4"])
def test_a_norm_with_a_gate_keeps_its_own_code(tmp_path, family):
    result = Launch(fused_and_own_outputs_are_equal, tmp_path, family, ranks=1).finish()
    assert result.statuses == [0], result.output
