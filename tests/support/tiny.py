"""Tiny random models, real tokenizers trained on a few lines, and made-up data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "likes",
    "finds",
    "red",
    "green",
    "small",
    "big",
    "today",
    "here",
    "Hello",
    "world",
    "yes",
    "no",
    "one",
    "two",
]
PROMPTED = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}" + PROMPTED


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def trainer(alphabet=None):
    special = ["<unk>", "<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"]
    alphabet = alphabet or pre_tokenizers.ByteLevel.alphabet()
    return trainers.BpeTrainer(vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False)


def tokenizer(style="bytes", bos=False, pad="<pad>", template=CHATML):
    """`bytes` is GPT-2's kind. `pieces` is SentencePiece's: it puts a space in front of a text."""
    rng = random.Random(0)
    corpus = [sentence(rng, 3, 9) for _ in range(200)] + [
        "### Instruction:\n\n### Input: ### Response:\n user assistant"
    ] * 20
    if style == "bytes":
        core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        core, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), [chr(code) for code in range(33, 127)] + ["\n", "é"]
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.train_from_iterator(corpus, trainer(alphabet))
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>" if bos else None, eos_token="</s>", pad_token=pad, chat_template=template
    )


_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_COMMON, "num_key_value_heads": 2, "intermediate_size": 50, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_experts": 4}
FAMILIES = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "phi3": _LLAMA,
    "gpt2": _COMMON,
    "gpt_neox": {**_COMMON, "intermediate_size": 50},
    "opt": {**_COMMON, "ffn_dim": 50, "word_embed_proj_dim": 16},
    "mixtral": {**_LLAMA, "intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2},
    "falcon": _COMMON,
    "mistral": {**_LLAMA, "sliding_window": 5},
    "gemma2": {
        **_LLAMA,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt_oss": {
        **_LLAMA,
        "intermediate_size": 48,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "granite": {**_LLAMA, "logits_scaling": 4.0, "embedding_multiplier": 2.0},
    "cohere": {**_LLAMA, "logit_scale": 0.25},
    "bloom": _COMMON,
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **_LLAMA,
        **_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 16,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
    "qwen3_moe": {**_LLAMA, **_EXPERTS},
    "phi": {**_COMMON, "intermediate_size": 50},  # its head has a bias
}


def model(family="llama", seed=0, vocabulary=341, **changes):
    """An odd vocabulary and large weights: sizes that do not divide among ranks, and mistakes that show."""
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(
        family, vocab_size=vocabulary, initializer_range=0.15, **ids | FAMILIES[family] | changes
    )
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(folder, family="llama", words=None, **changes):
    model(family, **changes).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def rows(kind, count, seed=0):
    rng = random.Random(seed)
    made = []
    for index in range(count):
        prompt, good, bad = sentence(rng, 2, 12) + "\n", "yes " + sentence(rng, 1, 9), "no " + sentence(rng, 1, 9)
        shapes = {
            "single": {"completion": good},
            "pair": {"chosen": good, "rejected": bad},
            "labelled": {"completion": good if index % 3 else bad, "label": bool(index % 3)},
        }
        made.append({"prompt": prompt, **shapes[kind]})
    return made


def write_jsonl(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
