"""A tiny random checkpoint of any model type in transformers, made by shrinking its default config."""

import copy
import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from tests.support import tiny

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, LAYERS, MOST_PARAMETERS = 360, 4, 20_000_000

_SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts "
    "num_shared_experts indexer_kv_heads",
    2: "num_key_value_heads num_kv_heads num_global_key_value_heads num_experts_per_tok top_k_experts moe_topk moe_k "
    "linear_num_key_heads indexer_n_heads index_n_heads hc_count heads_per_ngram num_query_groups",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads rotary_dim "
    "zero_expert_num indexer_compress_ratio",
    6: "sliding_window attention_chunk_size sliding_window_size window_size",
    8: "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_n_heads mamba_num_heads mamba_d_head "
    "mamba_head_dim mamba_d_state ssm_state_size state_size hidden_size_per_layer_input hc_lowrank qk_rope_head_dim "
    "qk_nope_head_dim laurel_rank time_step_rank mamba_dt_rank",
    16: "head_dim v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size index_head_dim "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size indexer_head_dim "
    "expert_ffn_hidden_size chunk_size mamba_chunk_size ple_embed_dim kv_channels d_kv dim_head",
    32: "global_head_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size intermediate_size_mlp decoder_ffn_dim "
    "encoder_ffn_dim dense_intermediate_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim out_hidden_size word_embed_proj_dim mamba_d_ssm lru_width "
    "embedding_size output_dim projection_dim text_hidden_size",
    101: "ngram_vocab_size_base",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "indexer_budget",
}
SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed", "n_shared", "indexer_", "moe_interm")
"""Some defaults have None for these, and do not run."""
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_MAMBA = {"mamba_d_head": 16}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_NGRAMS = {"ple_layer_ids": [1]}
CHANGES = {
    # The defaults of these lack the layers that their published checkpoints have, or do not fit the sizes above.
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": _MAMBA | {"layer_types": _ALTERNATING},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "falcon_h1": {"lm_head_multiplier": 0.4, "embedding_multiplier": 3.0, "ssm_in_multiplier": 0.7},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 341},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 341},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "mamba2": {"num_heads": 8},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gemma3n_text": _GEMMA4,
    "llama4_text": {"floor_scale": 4, "no_rope_layers": [1, 0] * 2},
    "qwen4_exp_text": _NGRAMS,
    "qwen4_moe_text": _NGRAMS,
}


def _one_of_each(kinds, count):
    distinct = [kind for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    return (distinct[:1] * count + distinct)[-count:]


def _small_rope(rope, head):
    if "mrope_section" in rope:
        half = int(head * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    for inner in rope.values():
        if isinstance(inner, dict):
            _small_rope(inner, head)


def shrunk(config, is_text=True):
    """The keyword arguments for a tiny config of the same kind."""
    values = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    depth = next((values[key] for key in _DEPTHS if isinstance(values.get(key), int)), None)
    layers, small = LAYERS if is_text else 1, {}
    for key, value in values.items():
        if key in config.sub_configs and value is not None:
            small[key] = shrunk(value, is_text and value is config.get_text_config()) | {"model_type": value.model_type}
        elif key in _DEPTHS and isinstance(value, int):
            small[key] = layers
        elif isinstance(value, list) and len(value) == depth and "kv" in key and "shar" in key:
            small[key] = None
        elif isinstance(value, list) and len(value) == depth:
            small[key] = [SMALL[key]] * layers if key in SMALL else _one_of_each(value, layers)
        elif key in SMALL and (value > 0 if isinstance(value, int) else value is None and key.startswith(_NEEDED)):
            small[key] = SMALL[key]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            small[key] = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}.get(
                key, VOCABULARY - 1 - len(key) % 16
            )
        elif ("drop" in key or "jitter" in key) and isinstance(value, float):
            small[key] = 0.0
        elif key == "rope_parameters" and value:
            _small_rope(rope := copy.deepcopy(value), SMALL["head_dim"])
            small[key] = rope
    if "qk_rope_head_dim" in small:  # Latent attention has no grouped queries, and rotates only part of a head.
        small |= {key: size for key, size in {"num_key_value_heads": 4, "head_dim": 8}.items() if key in values}
    if "mrope" in str(getattr(config, "ignore_keys_at_rope_validation", "")) and "rope_parameters" in small:
        small["rope_parameters"].setdefault("mrope_section", None)
        _small_rope(small["rope_parameters"], SMALL["head_dim"])
    always = {"initializer_range": 0.1, "is_decoder": is_text, "eos_token_id": 2}
    return small | {key: value for key, value in always.items() if key in values} | CHANGES.get(config.model_type, {})


def auto_class(family):
    return AutoModelForImageTextToText if family in IMAGE_TEXT else AutoModelForCausalLM


def config(family, **changes):
    """`changes` are for the text model."""
    default = AutoConfig.for_model(family)
    values = shrunk(default)
    values.get("text_config", values).update(changes)
    return type(default)(**values)


def save(folder, family, **changes):
    small, auto = config(family, **changes), auto_class(family)
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(small)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(small, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # A matrix that starts at zero would hide mistakes behind it.
            if parameter.dim() > 1 and not parameter.any():
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder / "tokenizer")  # Some families' own classes would rebuild it otherwise.
    return folder


def load(folder, family):
    return auto_class(family).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
