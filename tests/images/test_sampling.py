"""Sampling after images follows the model's own distribution, and GRPO trains on exactly what was sampled."""

import itertools
import json

import pytest
import torch

from tests.support import plain, tiny, vision
from tests.support.ranks import Launch, command, words

GROUP = 3


def by_first_token(completion_ids, **_):
    return [float(ids[0] % 5) for ids in completion_ids]


def recording(line, file):
    from zerotune.inference.frozen import RunModels

    def sample(self, examples, count, judge, original=RunModels.sample):
        played = original(self, examples, count, judge)
        if self.ranks.is_first:
            with open(file, "a") as log:
                print(json.dumps([episode.logps for group in played.groups for episode in group]), file=log)
        return played

    RunModels.sample = sample
    command(line)


def train(ranks=2, **flags):
    """It also records the sampler's log-probs."""
    result = Launch(recording, words(**flags), flags["output_dir"].with_suffix(".logps"), ranks=ranks).finish()
    assert result.statuses == [0] * ranks, result.output
    return result.output


def groups_of(folder, step):
    episodes = map(json.loads, (folder / "rollouts" / f"step_{step}.jsonl").read_text().splitlines())
    logps = json.loads(folder.with_suffix(".logps").read_text().splitlines()[step - 1])
    episodes = [episode | {"sampler_logps": own} for episode, own in zip(episodes, logps, strict=True)]
    return [list(group) for _, group in itertools.groupby(episodes, lambda episode: episode["row"])]


def completion_of(episode):
    [sequence] = episode["sequences"]
    return [token for token in sequence["labels"] if token != -100]


def plain_grpo(folder, oracle, term_of):
    """The loss of the run's own episodes. The sampler's log-probs must be the oracle's, under each step's weights."""
    steps = itertools.count(1)

    def loss(model, rows):
        terms = []
        for row, group in zip(rows, groups_of(folder, next(steps)), strict=True):
            for episode in group:
                sequence = (row["prompt"], row["images"], completion_of(episode))
                logps = oracle.logps_after(model, *sequence)
                assert episode["sampler_logps"] == pytest.approx(logps.tolist(), abs=2e-3)
                terms.append(term_of(model, sequence, logps, episode))
        return torch.cat(terms).mean()

    return loss


def policy_gradient(model, sequence, logps, episode):
    return -(logps - logps.detach()).exp() * episode["advantage"]


@pytest.fixture
def sampling(flags, pictures):
    return flags | {
        "dataset_name": pictures / "prompt.jsonl",
        "num_generations": GROUP,
        "max_completion_length": 5,
        "save_rollouts": True,
        "max_steps": 3,
    }


_WAYS = {
    "frozen": {},
    "small prefills": {"micro_batch_tokens": 9},
    "trained": {"train_vision": True},
    "padded": {"layout": "padded"},
}
_QUICK = {("gemma3", "small prefills"), ("qwen3_5", "trained")}


@pytest.mark.parametrize(
    ("family", "way"),
    [
        pytest.param(*case, marks=() if case in _QUICK else pytest.mark.slow)
        for case in itertools.product(vision.FAMILIES, _WAYS)
    ],
)
def test_grpo(seeing, pictures, sampling, family, way):
    sampling |= {"model_name": seeing(family), "reward_funcs": f"{__file__}:by_first_token", **_WAYS[way]}
    output = train(**sampling)
    assert "sampling is slower" not in output
    loss = plain_grpo(sampling["output_dir"], vision.Oracle(seeing(family), pictures), policy_gradient)
    model = vision.load(seeing(family), sampling.get("train_vision"))
    plain.assert_follows(sampling, model, loss, vision.rows(pictures, "prompt"), tolerance=3e-4, noise=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"train_vision": True, "sequence_parallel": 2}], ids=["frozen", "trained"])
def test_on_policy_distillation(seeing, pictures, sampling, options):
    student, teacher = seeing("qwen3_vl"), seeing("qwen3_vl", seed=1)
    sampling |= {"model_name": student, "teacher_model": teacher, "on_policy": True, **options}
    train(**sampling)
    oracle = vision.Oracle(student, pictures)
    teacher = vision.load(teacher).requires_grad_(False)

    def reverse_kl(model, sequence, logps, episode):
        ours, theirs = (oracle.logits_after(one, *sequence).log_softmax(-1) for one in (model, teacher))
        return (ours.exp() * (ours - theirs)).sum(-1)

    loss = plain_grpo(sampling["output_dir"], oracle, reverse_kl)
    model = vision.load(student, options.get("train_vision"))
    plain.assert_follows(sampling, model, loss, vision.rows(pictures, "prompt"), noise=1e-5)


class Asker:
    def reset(self, **row):
        return " Go."

    def respond(self, message):
        return "Again."


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_an_episodes_later_turns_see_its_images(pictures, sampling, tmp_path, family):
    folder = vision.save(tmp_path / "model", family)
    stops = {"eos_token_id": [vision.Oracle(folder, pictures).stops[0], *range(6, 150)]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    rows = [row for row in vision.rows(pictures, "prompt") if row["images"]]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    sampling |= {"model_name": folder, "dataset_name": data, "image_root": pictures, "max_completion_length": 90}
    sampling |= {"environment": f"{__file__}:Asker", "reward_funcs": f"{__file__}:by_first_token", "max_steps": 1}
    train(1, **sampling)

    oracle, model = vision.Oracle(folder, pictures), vision.load(folder)
    turns = []
    for row, group in zip(rows, groups_of(sampling["output_dir"], 1), strict=False):
        inputs = dict(oracle.inputs(row["prompt"], row["images"]))
        for episode in group:
            logps = []
            for sequence in episode["sequences"]:
                ids, labels = torch.tensor([sequence["input_ids"]]), torch.tensor(sequence["labels"][1:])
                types = (ids == model.config.image_token_id).int()
                logits = model(**inputs | {"input_ids": ids, "attention_mask": None, "mm_token_type_ids": types}).logits
                logps += logits[0, :-1].log_softmax(-1)[labels >= 0, labels[labels >= 0]].tolist()
            assert episode["sampler_logps"] == pytest.approx(logps, abs=2e-3)
            turns.append(sum(message["role"] == "assistant" for message in episode["messages"]))
    assert max(turns) > 2


def test_a_placeholder_is_never_sampled(pictures, sampling, tmp_path):
    folder = vision.save(tmp_path / "model", "llava")
    model = vision.load(folder)
    with torch.no_grad():  # After the first row's prompt, the placeholder gets a logit of 50.
        row = vision.rows(pictures, "prompt")[0]
        votes = model.lm_head.weight[model.config.image_token_id]
        logits = vision.Oracle(folder, pictures).logits_after(model, row["prompt"], row["images"], [5])
        votes *= 50 / logits[0, model.config.image_token_id]
    model.save_pretrained(folder)
    sampling |= {"model_name": folder, "reward_funcs": f"{__file__}:by_first_token", "max_steps": 1}
    train(1, **sampling)
    episodes = list(itertools.chain.from_iterable(groups_of(sampling["output_dir"], 1)))
    assert all(model.config.image_token_id not in completion_of(episode) for episode in episodes)
    assert min(min(episode["sampler_logps"]) for episode in episodes) < -20  # There, it was all but certain.
