"""Under ZeRO-3, a rank holds only a few layers' whole weights at any time."""

import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from tests.support import plain, tiny
from tests.support.ranks import Launch, command, train, words
from zerotune.model.structure.quantized import nf4_config

LAYERS = 8


def train_and_count_live_layers(line):
    """Prints the most layers' worth of gathered matrices that were alive when any layer ended, in either pass."""
    seen, counts, layer_bytes = {}, [], []

    def count(*_):
        counts.append(sum(size for storage, size in seen.items() if not storage.expired()) / layer_bytes[0])

    def after_forward(module, _, output):
        if type(module).__name__.endswith("DecoderLayer") and torch.is_grad_enabled() and not output.is_meta:
            matrices = [each for name, each in module.named_parameters() if each.dim() > 1 and "lora_" not in name]
            layer_bytes.append(sum(each.nbytes for each in matrices))
            seen.update({StorageWeakRef(each.untyped_storage()): each.nbytes for each in matrices})
            count()
            output.register_hook(count)

    torch.nn.modules.module.register_module_forward_hook(after_forward)
    command(line)
    print(f"live layers {max(counts):.2f} in {len(layer_bytes) // LAYERS} micro-batches")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"lora_r": 2, "load_in_4bit": True, "gradient_checkpointing": "none"}),
        ("llama", {"lora_r": 2, "load_in_4bit": True, "gradient_checkpointing": "all"}),
        ("qwen3_moe", {"gradient_checkpointing": "none"}),
        ("gpt_oss", {"gradient_checkpointing": "none"}),
    ],
)
@pytest.mark.slow
def test_gathered_weights_do_not_outlive_their_layer(flags, tmp_path, family, changes):
    folder = tiny.save(tmp_path / "model", family, num_hidden_layers=LAYERS, hidden_size=128, intermediate_size=256)
    flags |= changes | {"model_name": folder, "deepspeed_config": "zero3", "micro_batch_tokens": 20, "max_steps": 2}
    flags["shard_frozen_weights"] = "true"
    result = Launch(train_and_count_live_layers, words(**flags)).finish()
    found = re.findall(r"live layers (\S+) in (\d+) micro-batches", result.output)
    assert result.statuses == [0, 0] and len(found) == 2, result.output
    for live, micro_batches in found:
        assert 0.9 <= float(live) <= 3 and int(micro_batches) >= 4


def test_experts_without_checkpointing_follow_plain_pytorch(flags, config, tmp_path):
    flags |= {
        "model_name": tiny.save(tmp_path / "model", "qwen3_moe", num_hidden_layers=4),
        "deepspeed_config": config(zero={"stage3_max_reuse_distance": 0}),
        "gradient_checkpointing": "none",
        "router_loss_weight": 0,
        "micro_batch_tokens": 30,
    }
    train(**flags)
    plain.assert_follows_sft(flags)


def train_and_count_whole_4bit_weights(line):
    """Prints the most 4-bit weights that were whole at once while the model loaded."""
    arrived, counts = [], []

    def on_arrival(module, name, parameter):
        if getattr(parameter, "quant_state", None) is not None and not any(parameter is each for each in arrived):
            arrived.append(parameter)
            counts.append(sum(each.numel() > 0 for each in arrived))

    torch.nn.modules.module.register_module_parameter_registration_hook(on_arrival)
    command(line)
    print(f"at most {max(counts)} of {len(arrived)} whole")


@pytest.mark.parametrize(("family", "matrices"), [("qwen2", 14), ("gpt2", 8)])
def test_a_4bit_model_is_sharded_as_it_loads_and_trains_as_bitsandbytes_does(flags, tmp_path, family, matrices):
    sizes = {"intermediate_size": 128} if family == "qwen2" else {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    folder = tiny.save(tmp_path / "model", family, hidden_size=64, **sizes | {"head_dim": 16})
    lora = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(plain.load(folder), lora).save_pretrained(tmp_path / "adapter")
    flags |= {"model_name": folder, "load_lora_from": tmp_path / "adapter", "load_in_4bit": True}
    flags["shard_frozen_weights"] = "true"
    output = Launch(train_and_count_whole_4bit_weights, words(**flags, micro_batch_tokens=30)).finish().output
    assert output.count(f"at most 1 of {matrices} whole") == 2, output

    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4_config(torch.float32), device_map="cpu")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).train()
    plain.assert_same_steps(flags["output_dir"], plain.train(model, plain.sft(folder), tiny.rows("single", 11), flags))


def with_fetches_as_copies(line):
    """On a GPU, one rank's fetch of an offloaded weight is a copy to the device. On a CPU it would copy nothing."""
    from deepspeed.runtime.zero import partition_parameters

    own = partition_parameters._no_gather_coalesced

    def copying(parameters):
        handle = own(parameters)
        for parameter in parameters:
            parameter.data = parameter.data.clone()
        return handle

    partition_parameters._no_gather_coalesced = copying
    train_and_count_live_layers(line)


def test_offloaded_experts_leave_a_single_device_after_their_layer(flags, config, tmp_path):
    flags["model_name"] = tiny.save(
        tmp_path / "model", "qwen3_moe", num_hidden_layers=LAYERS, moe_intermediate_size=256
    )
    flags |= {"deepspeed_config": config("zero3_offload_params", zero={"stage3_max_reuse_distance": 0}), "max_steps": 1}
    result = Launch(with_fetches_as_copies, words(**flags, lora_r=2, gradient_checkpointing="none"), ranks=1).finish()
    assert 0.9 <= float(re.findall(r"live layers (\S+)", result.output)[0]) <= 3, result.output


def test_a_frozen_model_is_offloaded_on_one_rank_too(flags, files, llama):
    flags |= {"dataset_name": files["pair"], "deepspeed_config": "zero3_offload_params", "max_steps": 1}
    assert (
        Launch(report_engines, words(**flags, ref_model=llama), ranks=1).finish().output.count("engine at stage 3") == 2
    )


def report_engines(line):
    from zerotune.distributed.zero_engine import ZeroEngine

    own = ZeroEngine.__init__

    def reporting(engine, *arguments):
        own(engine, *arguments)
        print("engine at stage", engine.stage)

    ZeroEngine.__init__ = reporting
    command(line)
