"""Evaluation during a run: its metrics, early stopping, and the export of the best model."""

import math
import re

import pytest
import torch

from tests.checkpoint.runs import snapshot, stop
from tests.support import plain, tiny
from tests.support.ranks import column, metrics, train, zerotune


def by_transformers(folder, rows):
    """The sum of the losses, the number of right predictions, and the number of targets."""
    model, words, totals = plain.load(folder), tiny.tokenizer(), torch.zeros(3)
    for row in rows:
        start, ids = len(words(row["prompt"]).input_ids), words(row["prompt"] + row["completion"] + "</s>").input_ids
        logits, targets = model(torch.tensor([ids])).logits[0, start - 1 : -1].detach(), torch.tensor(ids[start:])
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        totals += torch.tensor([loss, (logits.argmax(-1) == targets).sum(), len(targets)])
    return totals


def test_each_epoch_has_the_loss_per_source_the_accuracy_and_the_perplexity(flags, tmp_path):
    sources = {"seen": tiny.rows("single", 5), "new": tiny.rows("single", 3, seed=9)}
    files = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in sources.items()]
    train(2, **flags | {"max_steps": 7, "learning_rate": 1e-2}, eval_dataset=files, eval_epochs=1)
    lines = metrics(flags["output_dir"], "eval_loss")
    totals = {name: by_transformers(flags["output_dir"] / "final", rows) for name, rows in sources.items()}
    loss, right, targets = sum(totals.values()).tolist()
    expected = {
        "eval_loss": loss / targets,
        "eval_perplexity": math.exp(loss / targets),
        "eval_mean_token_accuracy": right / targets,
    }
    expected |= {f"eval_loss_{name}": float(total[0] / total[2]) for name, total in totals.items()}
    assert [line["step"] for line in lines] == [0, 3, 6, 7] and right > 0
    assert {name: lines[-1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_early_stopping_survives_a_resume_and_the_best_model_is_exported(flags, tmp_path):
    held_out = tiny.rows("single", 4, seed=9)
    flags |= {"max_steps": 60, "learning_rate": 3e-2, "eval_steps": 2, "early_stopping_patience": 2, "keep_best": True}
    flags |= {"eval_dataset": tiny.write_jsonl(tmp_path / "eval.jsonl", held_out)}
    run, other = flags["output_dir"], tmp_path / "stopped"
    assert "Stopping early" in train(2, **flags)
    losses, last = column(run, "eval_loss"), column(run, "step")[-1]
    assert last < 60 and losses.index(min(losses)) == len(losses) - 3
    for name, loss in (("best", min(losses)), ("final", losses[-1])):
        total = by_transformers(run / name, held_out)
        assert float(total[0] / total[2]) == pytest.approx(loss, rel=1e-4)

    stop(last - 1, flags | {"output_dir": other})
    train(2, **flags | {"output_dir": other})
    assert column(other, "eval_loss") == pytest.approx(losses, rel=1e-5)

    before = snapshot(run)
    train(2, **flags)
    assert snapshot(run) == before


def test_a_scorer_sees_the_rows_other_columns(llama, tmp_path):
    rows = [row | {"Gold Answer": number} for number, row in enumerate(tiny.rows("single", 3))]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    (tmp_path / "my.py").write_text(
        "def score(prompt, response, gold_answer, **rest):\n    return gold_answer + len(rest['completion']) * 0"
    )
    asked = {"eval_dataset": data, "sample_prompts": data, "sample_max_new_tokens": 2, "output": tmp_path / "out.csv"}
    zerotune("evaluate", llama, scorer=f"{tmp_path}/my.py:score", **asked)
    header, values = (line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines())
    assert [float(value) for name, value in zip(header, values, strict=True) if "score" in name] == [1]


def test_the_report_joins_curves_and_shows_what_differs(flags, files, tmp_path, charts):
    flags |= {"dataset_name": files["pair"], "eval_fraction": 0.2, "max_steps": 2}
    output = train(1, **flags)
    train(1, **flags | {"output_dir": tmp_path / "other", "lora_r": 2})
    assert re.search(r"lr 0\.001.*grad norm [\d.]+.*epoch 1\.00", output)
    zerotune("report", flags["output_dir"], tmp_path / "other", output=tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    charts = dict(re.findall(r"(?s)<figcaption>(.*?)</figcaption>(.*?)</figure>", page))
    assert all(f">{side}<" in charts[title] for side in ("chosen", "rejected") for title in ("Rewards", "Eval rewards"))
    alone = (flags["output_dir"] / "report.html").read_text()
    charts = dict(re.findall(r"(?s)<figcaption>(.*?)</figcaption>(.*?)</figure>", alone))
    assert all(f">{label}<" in charts["Loss"] for label in ("training", "eval"))
    assert all(f">{side}, training<" in charts["Rewards"] for side in ("chosen", "rejected"))
    differing = re.findall(r"<th>(--\w+)", page.partition("differ between")[2].partition("</table>")[0])
    assert "--lora_r" in differing and "--batch_size" not in differing
    assert "pair.jsonl" in page and "LoRA, rank 2" in page
