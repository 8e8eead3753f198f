"""Model configs of real shapes, a tokenizer and data, all made without a network."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from zerotune.formats import Json


def _shape(
    hidden: int, mlp: int, layers: int, heads: int, key_heads: int, vocabulary: int, tied: bool, **others: object
) -> Json:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        **others,
    }


_EXPERTS = {"model_type": "qwen3_moe", "num_experts_per_tok": 8, "norm_topk_prob": True, "head_dim": 128}
SHAPES = {
    "1b": _shape(2048, 8192, 16, 32, 8, 128256, True),  # Llama 3.2 1B
    "8b": _shape(4096, 14336, 32, 32, 8, 128256, False),  # Llama 3.1 8B
    "70b": _shape(8192, 28672, 80, 64, 8, 128256, False),  # Llama 3.1 70B
    "qwen2.5-1.5b": _shape(1536, 8960, 28, 12, 2, 151936, True, model_type="qwen2"),
    "qwen3-30b-a3b": _shape(
        2048, 6144, 48, 32, 4, 151936, False, **_EXPERTS, num_experts=128, moe_intermediate_size=768
    ),
    "gemma3-4b": _shape(
        2560, 10240, 34, 8, 4, 262208, True, model_type="gemma3_text", head_dim=256, sliding_window=1024
    ),
    "small": _shape(256, 896, 2, 4, 2, 2048, True),  # It has Llama's proportions, and trains on a CPU at 32K tokens.
    "tiny": _shape(64, 128, 2, 4, 2, 2048, True),
    "tiny-moe": _shape(64, 128, 2, 4, 2, 2048, False, **_EXPERTS, num_experts=16, moe_intermediate_size=32),
}
WORDS = [f"w{index}" for index in range(2000)]


def config_of(name: str) -> PreTrainedConfig:
    """The config of one of the `SHAPES`, of a folder or of a hub id."""
    if name in SHAPES:
        return AutoConfig.for_model(**SHAPES[name], max_position_embeddings=32768)
    return AutoConfig.from_pretrained(name)


def word_tokenizer() -> PreTrainedTokenizerFast:
    """It has one token for each of the words w0 to w1999."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def write_model(folder: Path, shape: str, **changes: object) -> None:
    """A config and a tokenizer, with no weights."""
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    AutoConfig.for_model(**SHAPES[shape] | ids | {"max_position_embeddings": 32768} | changes).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    # Some families' own tokenizer classes would replace the word-level model with an empty one.
    (folder / "tokenizer").mkdir(exist_ok=True)
    PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder / "tokenizer")


def write_data(path: Path, pairs: bool, median: int, rows: int = 2000, system_prompt: int = 0) -> None:
    """Prompts and answers of log-normal lengths, as real ones have. `median` is in tokens, for each of them.

    Every prompt is preceded by the same `system_prompt` tokens.
    """
    rng = random.Random(0)
    system = "".join(f"{word} " for word in rng.choices(WORDS, k=system_prompt))

    def text() -> str:
        return " ".join(rng.choices(WORDS, k=min(900, 1 + int(median * rng.lognormvariate(0, 0.7))))) + " "

    answers = ("chosen", "rejected") if pairs else ("completion",)
    lines = ({"prompt": system + text()} | {name: text() for name in answers} for _ in range(rows))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_long_rows(path: Path, lengths: Sequence[int], pairs: bool = False) -> None:
    """One row for each of these numbers of tokens. Nearly all of an answer is learned, and little of a pair."""
    rng = random.Random(0)

    def text(tokens: int) -> str:
        return " ".join(rng.choices(WORDS, k=tokens)) + " "

    with path.open("w") as file:
        for length in lengths:
            # Each answer also gets an EOS.
            if pairs:
                answer = length // 8
                row = {"prompt": text(length - 2 * answer), "chosen": text(answer - 1), "rejected": text(answer - 1)}
            else:
                row = {"prompt": text(8), "completion": text(length - 9)}
            print(json.dumps(row), file=file)
