"""The tokenizers that released_tokens.jsonl was made with."""

from tokenizers import processors

from tests.support import templates, tiny

NAMES = ("bytes", "pieces", "qwen3", "gemma3", "llama3_1", "gemma4", "gptoss")


def named(name):
    if name not in ("bytes", "pieces"):
        return templates.tokenizer(name)
    tokenizer = tiny.tokenizer(name, bos=name == "pieces")
    if name == "pieces":  # It also appends an EOS to every text.
        special = [("<s>", 1), ("</s>", 2)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=special
        )
    return tokenizer
