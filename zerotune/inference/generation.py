"""Greedy answers to prompts, batched and split over the ranks."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from zerotune.engine.runner import Runner

_PROMPTS_AT_ONCE = 16


def _generate(
    runner: Runner, model: PreTrainedModel, prompts: list[list[int]], config: GenerationConfig
) -> list[list[int]]:
    width = max(map(len, prompts))
    input_ids = torch.tensor(
        [[config.pad_token_id] * (width - len(ids)) + ids for ids in prompts], device=runner.ranks.device
    )
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=runner.ranks.device)
    # A rank whose answers have ended must keep gathering weights with the others.
    output = model.generate(
        input_ids=input_ids, attention_mask=mask, generation_config=config, synced_gpus=runner.ranks.count > 1
    )
    return output[:, width:].tolist()


@torch.no_grad()
def generate(
    runner: Runner,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stops: list[int],
) -> list[str]:
    """On every rank, one answer for each prompt. Greedy decoding draws no random number."""
    ranks, text = runner.ranks, runner.model.model.config.get_text_config()
    if not getattr(text, "rope_parameters", None) and (positions := getattr(text, "max_position_embeddings", None)):
        max_new_tokens = min(max_new_tokens, max(positions // 2, positions - max(map(len, prompts))))
        prompts = [ids[max_new_tokens - positions :] for ids in prompts]
    config = GenerationConfig(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # Similar lengths need less padding.
    answers = {}
    runner.model.set_mode(training=False, dropout=False)
    with runner.model.own_attention() as model, runner.allowing_direct_calls(model):
        for start in range(0, len(order), _PROMPTS_AT_ONCE * ranks.count):
            mine = order[start : start + _PROMPTS_AT_ONCE * ranks.count][ranks.index :: ranks.count]
            batch = [prompts[index] for index in mine] or [prompts[order[0]]]  # An idle rank must still take part.
            rows = _generate(runner, model, batch, config)
            for index, row in zip(mine, rows, strict=False):
                end = next((at for at, token in enumerate(row) if token in stops), len(row))
                whole, asked = (
                    tokenizer.decode(ids, skip_special_tokens=True)
                    for ids in (prompts[index] + row[:end], prompts[index])
                )
                answers[index] = whole[len(asked) :]
    return ranks.gather_by_index(answers)
