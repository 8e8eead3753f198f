"""Greedy answers to prompts, batched and split over the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from zerotune.engine.runner import Runner

_PROMPTS_AT_ONCE = 16


def _generate(runner: Runner, model: Any, prompts: list[list[int]], config: GenerationConfig) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor(
        [[config.pad_token_id] * (width - len(each)) + each for each in prompts], device=runner.ranks.device
    )
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=runner.ranks.device)
    # A rank whose answers have ended must go on gathering weights with the others.
    output = model.generate(
        input_ids=ids, attention_mask=mask, generation_config=config, synced_gpus=runner.ranks.count > 1
    )
    return output[:, width:].tolist()


@torch.no_grad()
def generate(
    runner: Runner, tokenizer: Any, prompts: Sequence[list[int]], max_new_tokens: int, stops: list[int]
) -> list[str]:
    """On every rank, one answer for each prompt. Greedy decoding draws no random number."""
    ranks, text = runner.ranks, runner.scorer.model.config.get_text_config()
    if not getattr(text, "rope_parameters", None) and (positions := getattr(text, "max_position_embeddings", None)):
        max_new_tokens = min(max_new_tokens, max(positions // 2, positions - max(map(len, prompts))))
        prompts = [each[max_new_tokens - positions :] for each in prompts]
    config = GenerationConfig(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # like lengths need less padding
    answers = {}
    runner.scorer.set_mode(training=False, dropout=False)
    with runner.scorer.own_attention() as model, runner.each_call_a_pass(model):
        for start in range(0, len(order), _PROMPTS_AT_ONCE * ranks.count):
            mine = order[start : start + _PROMPTS_AT_ONCE * ranks.count][ranks.index :: ranks.count]
            batch = [prompts[index] for index in mine] or [prompts[order[0]]]  # an idle rank runs a dummy
            rows = _generate(runner, model, batch, config)
            for index, row in zip(mine, rows, strict=False):
                end = next((at for at, token in enumerate(row) if token in stops), len(row))
                whole, asked = (
                    tokenizer.decode(each, skip_special_tokens=True)
                    for each in (prompts[index] + row[:end], prompts[index])
                )
                answers[index] = whole[len(asked) :]
    merged = {index: answer for theirs in ranks.gather(answers) for index, answer in theirs.items()}
    return [merged[index] for index in range(len(prompts))]
