"""Greedy answers to prompts, as text."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from zerotune.data.needs import Sampling
from zerotune.data.prompts import SamplePrompt
from zerotune.episodes.turn import TurnRequest
from zerotune.inference.sampler import ModelSampler


def generate(
    sampler: ModelSampler,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    sample_prompts: Sequence[SamplePrompt],
    max_new_tokens: int,
) -> list[str]:
    """On every rank, one answer for each prompt, with any special tokens but the stop token."""
    prompts = [prompt.ids for prompt in sample_prompts]
    text_config = config.get_text_config()
    has_rope = getattr(text_config, "rope_parameters", None)
    has_images = any(prompt.images for prompt in sample_prompts)
    if not has_rope and not has_images and (positions := getattr(text_config, "max_position_embeddings", None)):
        # Without RoPE the positions are a hard limit. The answer gets what the longest prompt leaves, or else half
        # of them, and the prompts lose their start to make room.
        longest_prompt = max(map(len, prompts))
        max_new_tokens = min(max_new_tokens, max(positions // 2, positions - longest_prompt))
        prompt_room = positions - max_new_tokens
        prompts = [prompt[-prompt_room:] for prompt in prompts]
    requests = []
    for prompt, sample in zip(prompts, sample_prompts, strict=True):
        requests.append(TurnRequest(prompt, 0, max_new_tokens, sample.images))
    sampled = sampler.sample(requests, Sampling(1, max_new_tokens, temperature=0))
    answers = []
    for prompt, completion in zip(prompts, sampled, strict=True):
        ids = completion.ids if completion.is_truncated else completion.ids[:-1]
        # Decoded alone, the answer could lose its leading space.
        whole_text = tokenizer.decode(prompt + ids)
        prompt_text = tokenizer.decode(prompt)
        answers.append(whole_text[len(prompt_text) :])
    return answers
