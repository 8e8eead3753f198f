import json
import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.objectives import formulas
from tests.support import plain, tiny
from tests.support.ranks import column, metrics, train, zerotune
from zerotune.data.corpus import load_corpus
from zerotune.data.tokenizer import load_tokenizer
from zerotune.objectives.kto import KTO
from zerotune.settings import Settings

PAIRS, LABELLED = tiny.rows("pair", 11), tiny.rows("labelled", 11)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("single", {"objective": "sft"}, marks=pytest.mark.slow),
        pytest.param("pair", {"objective": "csft"}, marks=pytest.mark.slow),
        ("pair", {"objective": "dpo"}),
        pytest.param("pair", {"objective": "dpo", "loss": "orpo"}, marks=pytest.mark.slow),
        ("labelled", {"objective": "kto"}),
        pytest.param("pair", {"objective": "reward"}, marks=pytest.mark.slow),
        pytest.param("labelled", {"objective": "ppo"}, marks=pytest.mark.slow),
        pytest.param("pair", {"objective": "ppo", "lora_r": 2}, marks=pytest.mark.slow),
        ("pair", {"objective": "reward", "lora_r": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_ranks_budget_and_resuming_change_nothing(flags, files, tmp_path, charts, kind, changes):
    """One rank, unbroken, against two ranks that stop and go on at another budget. Step 3 holds a single example."""
    flags |= changes | {
        "dataset_name": files[kind],
        "eval_dataset": files[kind],
        "max_eval_examples": 3,
        "max_examples": 11,
    }
    train(1, **flags | {"output_dir": tmp_path / "unbroken"})
    train(**flags | {"max_steps": 2, "micro_batch_tokens": 1})
    train(**flags | {"micro_batch_tokens": 50})
    for ours, theirs in zip(metrics(flags["output_dir"]), metrics(tmp_path / "unbroken"), strict=True):
        for name in theirs:
            if not any(word in name for word in ("seconds", "memory", "computed_tokens")):
                assert math.isfinite(ours[name]) and ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=2e-5), name
    assert column(flags["output_dir"], "eval_loss")[-1] == pytest.approx(
        column(tmp_path / "unbroken", "eval_loss")[-1], abs=2e-5
    )
    plain.assert_same_weights(
        plain.weights(flags["output_dir"] / "final"), plain.weights(tmp_path / "unbroken" / "final")
    )
    assert "<figcaption>Loss</figcaption><svg" in (flags["output_dir"] / "report.html").read_text()


@pytest.mark.parametrize(
    ("formula", "changes", "has_reference"),
    [
        (formulas.cdpo, {"label_smoothing": 0.2}, True),
        (formulas.simpo, {"loss": "simpo"}, False),
        (formulas.slic, {"loss": "slic"}, False),
        (formulas.orpo, {"loss": "orpo"}, False),
    ],
)
def test_pair_loss_equals_its_formula(flags, files, llama, tmp_path, formula, changes, has_reference):
    # Against the model itself every log-ratio starts at 0, where a loss may have a kink.
    other = tiny.save(tmp_path / "other", seed=9, num_hidden_layers=1)
    output = train(
        1, **flags | changes | {"dataset_name": files["pair"], "ref_model": other if has_reference else None}
    )
    assert ("Reference pass" in output) == has_reference
    loss = plain.pairwise(llama, formula, plain.load(other))
    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(llama), loss, PAIRS, flags))


def test_a_users_loss_with_an_sft_term_and_another_reference(flags, files, llama, tmp_path):
    (tmp_path / "my.py").write_text("def square(pairs, beta):\n    return (beta * pairs.margin - 1) ** 2\n")
    other = tiny.save(tmp_path / "other", seed=9, num_hidden_layers=1)
    train(
        **flags
        | {"dataset_name": files["pair"], "loss": f"{tmp_path}/my.py:square", "sft_weight": 0.3, "ref_model": other}
    )
    pairs = plain.pairwise(
        llama, lambda w, x, ref_w, ref_x: (0.1 * ((w - ref_w).sum() - (x - ref_x).sum()) - 1) ** 2, plain.load(other)
    )

    def loss(model, rows):
        return pairs(model, rows) + 0.3 * plain.sft(llama)(model, [row | {"completion": row["chosen"]} for row in rows])

    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(llama), loss, PAIRS, flags))


@pytest.mark.parametrize("zero_baseline", [False, True])
def test_kto_equals_its_formula(flags, files, llama, zero_baseline):
    settings = Settings.of({"model_name": str(llama), "dataset_name": str(files["labelled"]), "eval_fraction": 0})
    corpus, kto = load_corpus(settings.data_spec, load_tokenizer(settings.model_spec)), KTO(KTO.Options())
    kto.start(corpus, settings.general.seed, settings.data.max_length)

    def answer(example):
        return example.sequences[0].input_ids[example.prompt_length :].tolist()

    answers = list(map(answer, corpus.examples(corpus.train)))
    partners = [answers.index(answer(kto.mismatched(example))) for example in corpus.examples(corpus.train)]
    assert all(LABELLED[mine]["prompt"] != LABELLED[theirs]["prompt"] for mine, theirs in enumerate(partners))

    output = train(
        **flags | {"dataset_name": files["labelled"], "desirable_weight": 1.5, "kto_zero_baseline": zero_baseline}
    )
    assert "7 desirable and 4 undesirable rows: try --desirable_weight 0.571" in output
    loss = formulas.kto(
        llama, None if zero_baseline else lambda row: LABELLED[partners[LABELLED.index(row)]], (1.5, 1.0)
    )
    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(llama), loss, LABELLED, flags))
    assert (max(loss.baselines) > 0) != zero_baseline


def test_csft_is_sft_after_a_control_token(flags, files, llama):
    lines = zerotune(
        "preview", model_name=llama, dataset_name=files["pair"], objective="csft", json=True, rows=2
    ).splitlines()
    good, bad = (json.loads(line)["sequences"][0] for line in lines[:2])
    ids, start = plain.encoder(llama)(PAIRS[0]["prompt"], PAIRS[0]["chosen"])
    assert good == {"input_ids": [*ids[:start], 340, *ids[start:]], "labels": [-100] * (start + 1) + ids[start:]}
    assert bad["input_ids"][start] == 341


def score(folder, ids):
    return plain.load(folder, AutoModelForSequenceClassification)(torch.tensor([ids])).logits[0, 0]


@pytest.mark.parametrize(("pad", "lora_r"), [("<pad>", 0), ("</s>", 0), ("</s>", 2)])
def test_a_reward_model_scores_the_same_in_transformers(flags, files, tmp_path, pad, lora_r):
    folder, run = (
        tiny.save(tmp_path / "model", words=tiny.tokenizer(pad=pad), tie_word_embeddings=False),
        flags["output_dir"],
    )
    train(
        **flags
        | {
            "model_name": folder,
            "dataset_name": files["pair"],
            "eval_dataset": files["pair"],
            "objective": "reward",
            "lora_r": lora_r,
        }
    )
    if lora_r:
        zerotune("export", run, tmp_path / "merged", merge=True)
    final, encode = tmp_path / "merged" if lora_r else run / "final", plain.encoder(folder)
    model, tokenizer = plain.load(final, AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(final)
    chosen, rejected = (
        model(
            **tokenizer.pad({"input_ids": [encode(row["prompt"], row[side])[0] for row in PAIRS]}, return_tensors="pt")
        ).logits
        for side in ("chosen", "rejected")
    )
    last = metrics(run, "eval_loss")[-1]
    assert last["eval_reward_chosen"] == pytest.approx(chosen.mean().item(), abs=1e-5)
    assert last["eval_loss"] == pytest.approx(-logsigmoid(chosen - rejected).mean().item(), abs=1e-5)
    assert last["eval_loss"] < column(run, "eval_loss")[0]


@pytest.mark.parametrize("scored", [False, True])
def test_ppo_equals_its_formula(flags, files, llama, tmp_path, scored):
    judge, rewards = None, [1.0 if row["label"] else -1.0 for row in LABELLED]
    if scored:  # by a model with another tokenizer
        folder = tiny.save(tmp_path / "model", words=tiny.tokenizer("pieces", bos=True))
        train(
            1,
            **flags
            | {
                "model_name": folder,
                "dataset_name": files["pair"],
                "objective": "reward",
                "output_dir": tmp_path / "judge",
            },
        )
        judge = tmp_path / "judge" / "final"
        lines = zerotune("preview", model_name=judge, dataset_name=files["labelled"], json=True, rows=0).splitlines()[
            :11
        ]
        rewards = [score(judge, json.loads(line)["sequences"][0]["input_ids"]).item() for line in lines]
    flags |= {"dataset_name": files["labelled"], "objective": "ppo", "reward_model": judge, "learning_rate": 3e-3}
    train(**flags)
    loss = formulas.ppo(llama, lambda row: rewards[LABELLED.index(row)])
    plain.assert_same_steps(
        flags["output_dir"], plain.train(formulas.with_value_head(plain.load(llama)), loss, LABELLED, flags), 2e-4
    )
    assert max(column(flags["output_dir"], "clip_fraction")) > 0
    assert "value_head.weight" in json.loads((flags["output_dir"] / "step_4" / "state.json").read_text())["tensors"]
    assert plain.weights(flags["output_dir"] / "final").keys() == plain.weights(llama).keys()


def test_ktos_mismatched_pairs_stay_within_the_models_positions(flags, tmp_path):
    long, short = "x" * 50, "y"
    rows = [{"prompt": long, "completion": short, "label": True}, {"prompt": short, "completion": long, "label": False}]
    model = tiny.save(tmp_path / "model", "gpt2", max_position_embeddings=64)
    train(
        1, **flags | {"model_name": model, "dataset_name": tiny.write_jsonl(tmp_path / "d.jsonl", rows), "max_steps": 1}
    )
    assert column(flags["output_dir"], "loss") == pytest.approx([0.5])


def test_ppo_raises_the_rewarded_answers_against_the_others(flags, files, llama):
    train(1, **flags | {"dataset_name": files["labelled"], "objective": "ppo", "max_steps": 9})
    before, after, encode = plain.load(llama), plain.load(flags["output_dir"] / "final"), plain.encoder(llama)
    changes = {True: [], False: []}
    for row in LABELLED:
        ids = encode(row["prompt"], row["completion"])
        changes[row["label"]].append((plain.token_logps(after, *ids) - plain.token_logps(before, *ids)).mean().item())
    assert min(changes[True]) > max(changes[False]) and sum(changes[True]) > 0 > sum(changes[False])
    assert min(column(flags["output_dir"], "kl")) > -1e-6
