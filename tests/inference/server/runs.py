"""A tiny GRPO run, and plain PyTorch on the episodes that it has saved."""

import json

import torch

from tests.support import tiny

ROWS = [{"prompt": row["prompt"]} for row in tiny.rows("single", 6)]
LENGTH = 6
_REWARD = (
    "def even(completion_ids, **_):\n    return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]\n"
)


def data_and_reward(folder):
    (folder / "reward.py").write_text(_REWARD)
    return {
        "dataset_name": tiny.write_jsonl(folder / "prompts.jsonl", ROWS),
        "reward_funcs": f"{folder / 'reward.py'}:even",
        "num_generations": 4,
        "max_completion_length": LENGTH,
    }


def episodes(run, step):
    return [json.loads(line) for line in (run / "rollouts" / f"step_{step}.jsonl").read_text().splitlines()]


def logps(model, episode, temperature=1.0):
    [sequence] = episode["sequences"]
    ids = torch.tensor(sequence["input_ids"])
    is_sampled = torch.tensor(sequence["labels"][1:]) != -100
    logits = model(ids[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[is_sampled, 0]


class CorrectedLoss:
    """The policy gradient with truncated importance sampling, for `plain.train`."""

    def __init__(self, run, temperature=1.0):
        self.run = run
        self.temperature = temperature
        self.step = 0
        self.mismatches = []
        """For each step, the largest difference between the policy's log-probs and the server's."""

    def __call__(self, model, rows):
        self.step += 1
        terms = []
        gaps = []
        for episode in episodes(self.run, self.step):
            own = logps(model, episode, self.temperature)
            gap = own.detach() - torch.tensor(episode["sampler_logps"])
            terms.append(-episode["advantage"] * gap.exp().clamp(max=3) * (own - own.detach()).exp())
            gaps.append(gap)
        self.mismatches.append(torch.cat(gaps).abs().max().item())
        return torch.cat(terms).mean()
