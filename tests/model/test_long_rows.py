"""MLP tiles and activation offloading, on one model in this process."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

from bench.hollow import Hollow
from tests.support import tiny
from tests.support.transformed import chooser, transformed
from zerotune.data.example import Example
from zerotune.distributed import patches
from zerotune.model.lora.adapters import add_adapter
from zerotune.model.structure.skeleton import decoder_layers
from zerotune.model.transforms import offloading, tiling
from zerotune.model.wrapper import ModelWithHead
from zerotune.options.resolved import ModelSpec, NewLora
from zerotune.packing.batch import collate


def prepared(model, **changes):
    wrapped = ModelWithHead(model, transformed(model, **changes), ("total_logp",))
    wrapped.set_mode(training=True, dropout=True)
    return wrapped


def gradients(wrapped, tokens):
    ids = np.random.RandomState(0).randint(3, 300, tokens).astype(np.int32)
    batch = collate([Example.of(ids[:-3], ids[-3:])], wrapped.path.layout)
    torch.manual_seed(0)
    trained = [parameter for parameter in wrapped.parameters() if parameter.requires_grad]
    return torch.autograd.grad(wrapped(batch=batch)["total_logp"], trained)


def peak(wrapped, tokens, memory=None):
    memory = memory or Hollow()
    with memory.computing(), memory:
        memory.count(list(wrapped.parameters()))
        before = memory.take_peak()
        gradients(wrapped, tokens)
    return memory.peak - before


def in_pieces(forward, *tensors):
    """The definition of tiles, with everything left to autograd."""
    pieces = zip(*(tensor.split(5, -2) for tensor in tensors), strict=True)
    return torch.cat([forward(*piece) for piece in pieces], -2)


@pytest.mark.parametrize("checkpointed", [0, 2])
@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", ()), ("gemma2", ("fused-linear",)), ("qwen3_next", ()), ("gpt2", ())]
)
def test_the_backward_pass_has_the_dropout_masks_of_the_forward_pass(family, kernels, checkpointed):
    def with_dropout():
        model = tiny.model(family)
        if family != "gpt2":  # That has dropout of its own.
            add_adapter(model, ModelSpec("tiny", new_lora=NewLora(2, 4, dropout=0.5)), [], skips_frozen=False)
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    nn.init.normal_(parameter)
        return model

    options = {"kernels": chooser(*kernels), "checkpointed_layers": checkpointed, "offloaded_above": 0}
    ours = prepared(with_dropout(), mlp_tile_tokens=5, **options)
    theirs = prepared(with_dropout(), kernels=chooser(*kernels))
    mlps = [module for layer in decoder_layers(theirs.model) for module in tiling.mlps(layer)]
    assert len(mlps) == (4 if family == "qwen3_next" else 2)
    for module in mlps:
        patches.wrap_forward(module, in_pieces)
    torch.testing.assert_close(gradients(ours, 23), gradients(theirs, 23), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("mixtral", {"intermediate_size": 64})])
def test_tiles_halve_a_layers_peak(family, shape):
    def layer(**changes):
        model = tiny.model(family, **{"num_hidden_layers": 1, "intermediate_size": 112} | shape)
        return prepared(model, checkpointed_layers=1, **changes)

    assert peak(layer(mlp_tile_tokens=128), 2048) <= peak(layer(), 2048) / 2


def test_a_checkpointed_layer_runs_each_tile_twice_and_a_short_row_whole():
    wrapped, tokens = prepared(tiny.model(num_hidden_layers=1), checkpointed_layers=1, mlp_tile_tokens=10), []
    wrapped.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    gradients(wrapped, 25)
    gradients(wrapped, 10)
    assert tokens == [10, 10, 5, 10, 10, 5, 10, 10]


def test_a_module_that_only_looks_like_an_mlp_runs_whole(capsys):
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 50), nn.Linear(50, 32)

        def forward(self, hidden):
            return self.down(self.up(hidden).cumsum(1))

    def model():
        made = tiny.model()
        for layer in made.model.layers:
            layer.mlp = Shifting()
        return made

    ours = prepared(model(), mlp_tile_tokens=5, layouts=("padded",))
    assert "no MLP that can run in tiles" in "".join(capsys.readouterr())
    torch.testing.assert_close(gradients(ours, 23), gradients(prepared(model(), layouts=("padded",)), 23))


def test_offloading_leaves_two_inputs_on_the_device_reuses_its_blocks_and_spares_short_rows(monkeypatch):
    def deep(**changes):
        model = tiny.model(num_hidden_layers=12).requires_grad_(False)
        model.model.embed_tokens.requires_grad_()
        return prepared(model, checkpointed_layers=12, **changes)

    memory = Hollow()
    monkeypatch.setattr(offloading, "BLOCK_BYTES", 24_000)
    monkeypatch.setattr(offloading, "new_block", functools.partial(memory.on_host, offloading.new_block))
    ours, theirs = deep(offloaded_above=100), deep()
    gradients(ours, 100)
    assert memory.host == 0

    one_input = 512 * 32 * 4
    assert peak(theirs, 512) - peak(ours, 512, memory) == pytest.approx(10 * one_input, abs=one_input / 2)
    torch.testing.assert_close(gradients(ours, 300), gradients(theirs, 300), rtol=0, atol=0)
    assert memory.host == 11 * 3 * 24_000
