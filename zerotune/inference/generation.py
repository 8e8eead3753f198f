"""Greedy answers to prompts, as text."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from zerotune.data.needs import Sampling
from zerotune.inference.decoding import Request
from zerotune.inference.sampler import Sampler


def generate(
    sampler: Sampler,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stops: list[int],
) -> list[str]:
    """On every rank, one answer for each prompt."""
    text = config.get_text_config()
    if not getattr(text, "rope_parameters", None) and (positions := getattr(text, "max_position_embeddings", None)):
        max_new_tokens = min(max_new_tokens, max(positions // 2, positions - max(map(len, prompts))))
        prompts = [ids[max_new_tokens - positions :] for ids in prompts]
    answers = []
    sampled = sampler.sample([Request(prompt, [0]) for prompt in prompts], Sampling(1, max_new_tokens, temperature=0))
    for prompt, [completion] in zip(prompts, sampled, strict=True):
        said = completion[:-1] if completion[-1] in stops else completion
        whole, asked = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt + said, prompt))
        answers.append(whole[len(asked) :])
    return answers
