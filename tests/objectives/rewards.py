"""Reward functions for the tests. `recorded` also notes every rollout in the file that ROLLOUTS names."""

import json
import os


def parity(completion_ids, level, **_):
    """The rewards of a row of level 0 are all equal, and some completions have none."""
    return [
        0.1 if not own else None if ids[0] % 7 == 0 else float(sum(ids) % 3)
        for ids, own in zip(completion_ids, level, strict=True)
    ]


async def recorded(prompts, completions, completion_ids, level, trainer_state, log_metric):
    with open(os.environ["ROLLOUTS"], "a") as file:
        for prompt, ids, own in zip(prompts, completion_ids, level, strict=True):
            print(json.dumps([trainer_state.global_step, prompt, own, ids]), file=file, flush=True)
    log_metric("calls", 1)
    return [len(text) * bool(own) / 10 for text, own in zip(completions, level, strict=True)]


def constant(completions, **_):
    return [1] * len(completions)
