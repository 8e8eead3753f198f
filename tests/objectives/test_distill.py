"""Distillation against its formulas in plain PyTorch."""

import json
import shutil

import pytest
import torch

from tests.checkpoint.runs import assert_same_run, stop
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune

ROWS = tiny.rows("single", 11)


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """One has the student's vocabulary size. The other is of another family, with capped logits and more padding."""
    folder = tmp_path_factory.mktemp("teachers")
    return tiny.save(folder / "same", "qwen3", seed=1), tiny.save(folder / "wider", "gemma2", seed=1, vocabulary=350)


def distributions(model, ids, start):
    return model(torch.tensor([ids])).logits[0, start - 1 : -1].double()


def from_data(student, teacher, divergence, sft_weight=0):
    encode, teacher = plain.encoder(student), plain.load(teacher)

    def loss(model, rows):
        terms = []
        for ids, start in (encode(row["prompt"], row["completion"]) for row in rows):
            ours, theirs = distributions(model, ids, start).softmax(-1), distributions(teacher, ids, start).detach()
            terms.append(divergence(theirs.softmax(-1), ours) - sft_weight * plain.token_logps(model, ids, start))
        return torch.cat(terms).mean()

    return loss


def whole(teacher, student):
    return (teacher * (teacher / student).log()).sum(-1)


def on_top_five(teacher, student):
    ids = teacher[:, : student.shape[1]].topk(5).indices
    tops = (probabilities.gather(1, ids) for probabilities in (teacher, student))
    return whole(*(torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops))


@pytest.mark.parametrize(
    ("ranks", "teacher", "options", "divergence"),
    [
        (
            2,
            1,
            {"teacher_top_k": 5, "sft_weight": 0.3, "micro_batch_tokens": 30, "shard_frozen_weights": "true"},
            on_top_five,
        ),
        (1, 1, {"teacher_top_k": 5, "layout": "padded"}, on_top_five),
        (2, 0, {"teacher_top_k": 341}, whole),
    ],
    ids=["top k with an SFT term", "padded", "the whole vocabulary"],
)
def test_it_equals_its_formula(flags, llama, teachers, ranks, teacher, options, divergence):
    train(ranks, **flags, **options, teacher_model=teachers[teacher])
    model, weight = plain.load(llama), options.get("sft_weight", 0)
    expected = plain.train(model, from_data(llama, teachers[teacher], divergence, weight), ROWS, flags)
    plain.assert_same_steps(run := flags["output_dir"], expected)
    plain.assert_same_weights(plain.load(run / "final").state_dict(), model.state_dict())
    assert column(run, "sft_loss")[0] == pytest.approx(plain.sft(llama)(plain.load(llama), ROWS[:5]).item(), rel=1e-4)
    assert column(run, "kl")[0] + weight * column(run, "sft_loss")[0] == pytest.approx(expected[0][0], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"on_policy": True, "max_completion_length": 4}], ids=["data", "on policy"])
def test_a_model_is_at_no_distance_from_itself(flags, llama, options):
    train(1, **flags | {"max_steps": 1}, **options, teacher_model=llama, lora_r=2)
    assert column(flags["output_dir"], "loss") == pytest.approx([0], abs=1e-6)


def recording_samples(line, file):
    from zerotune.inference.frozen import RunModels

    def sample(self, examples, count, judge, original=RunModels.sample):
        played = original(self, examples, count, judge)
        if self.ranks.is_first:
            with open(file, "a") as log:
                print(json.dumps([[episode.completion_ids for episode in group] for group in played.groups]), file=log)
        return played

    RunModels.sample = sample
    command(line)


def on_samples(file, teacher):
    """The reverse KL on what `recording_samples` has written."""
    steps, teacher, tokenizer = map(json.loads, file.read_text().splitlines()), plain.load(teacher), tiny.tokenizer()

    def loss(model, rows):
        terms = []
        for row, group in zip(rows, next(steps), strict=True):
            prompt = tokenizer(row["prompt"]).input_ids
            for ids in group:
                ours, theirs = (distributions(one, prompt + ids, len(prompt))[:, :341] for one in (model, teacher))
                terms.append(whole(ours.softmax(-1), theirs.detach().softmax(-1)))
        return torch.cat(terms).mean()

    return loss


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_policy_is_the_reverse_kl_on_the_students_samples(flags, llama, teachers, tmp_path, ranks):
    line = words(**flags, teacher_model=teachers[1], on_policy=True, max_completion_length=5, num_generations=2)
    line += words(shard_frozen_weights="true")
    result = Launch(recording_samples, line, tmp_path / "samples.jsonl", ranks=ranks).finish()
    assert result.statuses == [0] * ranks, result.output
    loss = on_samples(tmp_path / "samples.jsonl", teachers[1])
    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(llama), loss, ROWS, flags))


def test_a_resume_reads_the_cache_and_computes_only_a_damaged_file_again(flags, teachers, tmp_path):
    flags |= {"teacher_model": teachers[0], "eval_fraction": 0.2}
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    stop(1, flags)
    shutil.copytree(run := flags["output_dir"], tmp_path / "damaged")
    assert "Teacher pass" not in train(**flags)
    assert_same_run(run, tmp_path / "unbroken", 0)

    file = sorted((tmp_path / "damaged" / "reference").glob("top64-*/*.safetensors"))[0]
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    output = train(1, **flags | {"output_dir": tmp_path / "damaged"})
    assert "is damaged" in output and "Teacher pass" in output and "Teacher pass: 11" not in output
    assert_same_run(tmp_path / "damaged", tmp_path / "unbroken", 1e-5)


def test_a_teacher_with_other_tokens_is_refused_before_anything_loads(flags, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", words=tiny.tokenizer("pieces"))
    (teacher / "model.safetensors").unlink()
    for name in ("plan", "train"):
        assert "has another tokenizer than the student" in zerotune(name, **flags, teacher_model=teacher, status=2)
