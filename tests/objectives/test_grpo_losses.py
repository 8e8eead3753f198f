"""Several updates per batch, with each of GRPO's losses, against TRL on the run's own episodes."""

import copy

import pytest
import torch

from tests.episodes.test_runs import ROWS, agent, models  # noqa: F401
from tests.support import agents, plain
from tests.support.ranks import column, train

GROUP = 4
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "dapo", "epsilon": 0.05, "epsilon_high": 0.08, "beta": 0.2, "mask_truncated_completions": True},
        {"loss": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.003},
        {"loss": "cispo", "epsilon_high": 1.05},
        pytest.param({"loss": "cispo", "temperature": 1.3}, marks=SLOW),
        pytest.param({"loss": "dr_grpo", "mask_truncated_completions": True, "scale_rewards": "batch"}, marks=SLOW),
        pytest.param({"loss": "grpo", "mask_truncated_completions": True, "beta": 0.2}, marks=SLOW),
        pytest.param({"loss": "dapo", "importance_sampling_level": "sequence", "epsilon": 0.003}, marks=SLOW),
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_trl_takes_the_same_steps_on_the_same_episodes(agent, config, tmp_path, options):  # noqa: F811
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = dict(options)
    loss = options.pop("loss")
    shared = options | {"max_steps": 4, "learning_rate": 0.5, "weight_decay": 0, "num_iterations": 3}
    shared |= {"max_completion_length": 58}
    ours = agent | shared | {"deepspeed_config": config(optimizer={"type": "SGD"}), "micro_batch_tokens": 300}
    train(2, **ours, loss=loss, max_grad_norm=0)
    run = agent["output_dir"]
    assert 0 < column(run, "truncated_share")[0] < 1

    def replay(prompts, trainer):
        batch = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None, "score": []}
        for episode in agents.episodes(run, trainer.state.global_step + 1):
            [sequence] = episode["sequences"]
            is_sampled = [int(label != -100) for label in sequence["labels"]]
            start = is_sampled.index(1)
            batch["prompt_ids"].append(sequence["input_ids"][:start])
            batch["completion_ids"].append(sequence["input_ids"][start:])
            batch["env_mask"].append(is_sampled[start:])
            batch["score"].append(episode["reward"])
        return batch

    settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
    settings |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 1e9, "shuffle_dataset": False}
    settings |= {"per_device_train_batch_size": 3 * GROUP, "num_generations": GROUP}
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(agent["model_name"])
    tokenizer.eos_token = agents.END
    theirs = trl.GRPOTrainer(
        plain.load(agent["model_name"]),
        lambda score, **_: score,
        trl.GRPOConfig(tmp_path / "trl", loss_type=loss, **settings, **shared),
        datasets.Dataset.from_list(ROWS),
        processing_class=tokenizer,
        rollout_func=replay,
    )
    theirs.train()
    steps = [line for line in theirs.state.log_history if "loss" in line]
    plain.assert_same_steps(run, [[line[key] for line in steps] for key in ("loss", "grad_norm")], 2e-3)
    plain.assert_same_weights(plain.load(run / "final").state_dict(), theirs.model.state_dict(), 1e-3)
    if "epsilon" in options or "epsilon_high" in options:
        assert max(column(run, "clipped_share")) > 0
    if "importance_sampling_level" not in options:  # There, TRL counts episodes and not tokens.
        clipped = [line["cispo_clip_ratio" if loss == "cispo" else "clip_ratio/region_mean"] for line in steps]
        assert column(run, "clipped_share") == pytest.approx(clipped, abs=1e-6)
    if "mask_truncated_completions" not in options:
        assert column(run, "entropy")[0] == pytest.approx(steps[0]["entropy"], rel=1e-3)


@SLOW
def test_steps_that_were_sampled_together_follow_a_plain_loop(agent, models):  # noqa: F811
    """TRL shuffles the episodes among such steps. With Qwen3's template, an episode's ratio spans its sequences."""
    agent |= {"model_name": models["qwen3"], "batch_size": 1, "max_steps": 3, "learning_rate": 0.01}
    options = {"steps_per_generation": 3, "importance_sampling_level": "sequence", "epsilon": 0.01}
    train(2, **agent, **options, micro_batch_tokens=200)
    batches = [agents.episodes(agent["output_dir"], step) for step in (1, 2, 3)]
    model = plain.load(agent["model_name"])
    old, remaining = copy.deepcopy(model), iter(batches)
    tokens = sum(len(agents.sampled_logps(old, episode)) for batch in batches for episode in batch)

    def loss(model, _):
        total = 0
        for episode in next(remaining):
            log_ratios = agents.sampled_logps(model, episode) - agents.sampled_logps(old, episode).detach()
            ratio, advantage = log_ratios.mean().exp(), episode["advantage"]
            total -= len(log_ratios) * torch.min(ratio * advantage, ratio.clamp(0.99, 1.01) * advantage)
        return total / (tokens / 3)

    plain.assert_same_steps(agent["output_dir"], plain.train(model, loss, ROWS, agent), 2e-3)
    assert max(len(episode["sequences"]) for episode in batches[1]) > 1
