"""The fused kernels in real families' layers. They run uncompiled here, and compiled in `tests/engine`."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from tests.model.test_families import assert_equals_own_forward
from tests.support import families, tiny
from tests.support.transformed import chooser, transformed
from zerotune.distributed import patches
from zerotune.kernels import elementwise
from zerotune.model.structure.skeleton import decoder_layers
from zerotune.model.transforms import fusion
from zerotune.model.transforms.wiring import observing

IDS = torch.arange(100, 112)[None]


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"), patches.undone_on_exit():
        yield


def built(family):
    torch.manual_seed(0)
    model = families.auto_class(family).from_config(families.config(family), attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))  # Norms start at one or zero, which would hide mistakes.
            if "q_norm" in name:  # Gemma 4 does not scale its attention logits, and large ones magnify rounding.
                parameter.mul_(0.3)
    return model


def wiring_of(model, index=0):
    layer = decoder_layers(model)[index]
    with torch.no_grad(), observing([layer]) as wirings:
        model(input_ids=IDS, use_cache=False)
    names = {module: name.rpartition(".")[2] for name, module in layer.named_modules()} | {None: None}
    wiring = wirings[layer]
    return {
        "groups": [[names[module] for module in group] for group in wiring.linear_groups if len(group) > 1],
        "norms": len(wiring.norms) + len(wiring.gated_norms),
        "first": names[wiring.first_norm],
        "qk": [names[module] for module in wiring.qk_norms],
        "rotary": wiring.has_rotary,
        "gates": len(wiring.gates),
        "branches": {names[module]: names[norm] for module, norm in wiring.branches.items()},
    }


MLP = ["gate_proj", "up_proj"]
LLAMA = {
    "groups": [["q_proj", "k_proj", "v_proj"], MLP],
    "norms": 2,
    "first": "input_layernorm",
    "qk": [],
    "rotary": True,
    "gates": 1,
    "branches": {"self_attn": "post_attention_layernorm"},
}
QWEN = LLAMA | {"norms": 4, "qk": ["q_norm", "k_norm"]}
SANDWICH = {"post_attention_layernorm": "pre_feedforward_layernorm", "post_feedforward_layernorm": None}
DELTA_NET = {
    "groups": [["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], MLP],
    "norms": 3,
    "rotary": False,
    "branches": {"linear_attn": "post_attention_layernorm"},
}


@pytest.mark.parametrize(
    ("family", "layer", "expected"),
    [
        ("llama", 0, LLAMA),
        ("mistral", 0, LLAMA),
        ("ministral3", 0, LLAMA),
        ("qwen3", 0, QWEN),
        ("qwen3_5_text", -1, QWEN),
        ("qwen3_5_text", 0, LLAMA | DELTA_NET),
        ("gemma2", 0, LLAMA | {"norms": 4, "branches": SANDWICH}),
        ("gemma3_text", 0, QWEN | {"norms": 6, "branches": SANDWICH}),
        (
            "gemma4_text",
            0,
            QWEN | {"norms": 8, "gates": 2, "branches": SANDWICH | {"post_per_layer_input_norm": None}},
        ),
        # Its norm subtracts the mean, and its rotary embedding pairs neighbouring values.
        ("cohere", 0, LLAMA | {"norms": 0, "first": None, "rotary": False, "branches": {}}),
        # It scales each branch before it is added.
        ("granite", 0, LLAMA | {"branches": {}}),
    ],
)
def test_what_is_fused(family, layer, expected):
    assert wiring_of(built(family), layer) == expected


@pytest.mark.parametrize("layouts", [("packed",), ("padded",)])
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5_text", "gemma3_text", "gemma4_text", "mistral", "phi3"])
def test_a_fused_model_equals_its_own_forward(family, has_lora, layouts, capsys):
    model = built(family)
    if has_lora:
        inject_adapter_in_model(LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False), model)
    reference = copy.deepcopy(model)
    kernels = chooser("fused-linear", "fused-layers")
    path = transformed(model, kernels=kernels, layouts=layouts, checkpointed_layers=2)
    assert [choice["kernel"] for choice in kernels.choices.values()] == ["fused-linear", "fused-layers"]
    assert "is not used" not in capsys.readouterr().err
    assert_equals_own_forward(model, reference, path)


@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid", "falcon_h1", "jamba"])
def test_other_gated_norms_and_modules_that_run_by_sequence_stay_right(family):
    model = built(family)
    reference = copy.deepcopy(model)
    path = transformed(model, kernels=chooser("fused-linear", "fused-layers"), checkpointed_layers=1)
    assert_equals_own_forward(model, reference, path)


def test_an_output_that_is_used_twice_is_not_deferred():
    model = tiny.model()
    mlp = model.model.layers[0].mlp

    def forward(hidden):
        gates = mlp.act_fn(mlp.gate_proj(hidden))
        return mlp.down_proj(gates * mlp.up_proj(hidden) + gates)

    mlp.forward = forward
    assert wiring_of(model) == LLAMA | {"gates": 0}


@pytest.mark.parametrize("change", ["in place", "gradients off"])
def test_an_output_that_was_computed_ahead_serves_only_the_same_call(change):
    def changed():
        model = tiny.model()
        mlp = model.model.layers[0].mlp

        def forward(hidden):
            hidden = hidden.clone()
            with torch.no_grad():
                gates = mlp.act_fn(mlp.gate_proj(hidden)).clone()
                if change == "in place":
                    values = mlp.up_proj(hidden.mul_(2))
            return mlp.down_proj(gates * (values if change == "in place" else mlp.up_proj(hidden)))

        mlp.forward = forward
        return model

    model = changed()
    assert MLP in wiring_of(model)["groups"]
    assert_equals_own_forward(model, changed(), transformed(model, kernels=chooser("fused-linear")))


def test_a_kernel_with_a_wrong_gradient_costs_one_notice(monkeypatch, capsys):
    monkeypatch.setattr(elementwise, "_rotate_back", lambda upstream, cos, sin: upstream)
    model, kernels = tiny.model(), chooser("fused-linear", "fused-layers")
    path = transformed(model, kernels=kernels, layers_to_checkpoint={frozenset(["fused-linear"]): 2}.get)
    assert [choice["kernel"] for choice in kernels.choices.values()] == ["fused-linear", "pytorch"]
    assert path.checkpointed_layers == 2
    assert capsys.readouterr().err.count("note:") == 1
    assert_equals_own_forward(model, tiny.model(), path)


def test_a_fault_in_a_layer_outside_the_trials_is_found_in_the_finished_model(monkeypatch, capsys):
    model, kernels = tiny.model(), chooser("fused-linear", "fused-layers")
    read, last_norm = fusion._read_norm, model.model.layers[-1].input_layernorm
    monkeypatch.setattr(
        fusion, "_read_norm", lambda module, kind: read(module, kind._replace(offset=float(module is last_norm)))
    )
    path = transformed(model, kernels=kernels)
    assert {choice["kernel"] for choice in kernels.choices.values()} == {"pytorch"}
    assert "because it changes this model's output" in capsys.readouterr().err
    assert_equals_own_forward(model, tiny.model(), path)


def test_a_second_replacement_of_a_forward_is_refused():
    module = torch.nn.Linear(1, 1)
    patches.replace_forward(module, torch.sin)
    patches.wrap_forward(module, lambda own, hidden: 2 * own(hidden))
    assert module(torch.ones(1)) == 2 * torch.ones(1).sin()
    with pytest.raises(RuntimeError, match="would discard"):
        patches.replace_forward(module, torch.cos)
