"""Classifiers against AutoModelForSequenceClassification and the text-classification pipeline."""

import csv
import json
import random
import re
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from tests.support import plain, tiny, vision
from tests.support.ranks import column, metrics, train, zerotune

CLASSES = ["<b>odd</b>", "animal", "colour / size"]
SLOW = pytest.mark.slow


def _rows():
    """Among them are equal texts, a prefix of another, a single token, and texts that end in either pad token."""
    rng = random.Random(0)
    texts = [tiny.sentence(rng, 2, 12) for _ in range(5)]
    texts += ["the cat sees", "the cat sees", "the cat", "a", "a dog</s>", "a bird<pad><pad>"]
    return [{"text": text, "label": CLASSES[index * index % 5 % 3 + (index == 6)]} for index, text in enumerate(texts)]


ROWS = _rows()
TEXTS = [row["text"] for row in ROWS]
LABELS = torch.tensor([CLASSES.index(row["label"]) for row in ROWS])


@pytest.fixture
def flags(flags, tmp_path):
    return flags | {"dataset_name": tiny.write_jsonl(tmp_path / "texts.jsonl", ROWS)}


def starting_classifier(folder, lora_r=0):
    """transformers' model, with the new head and the new adapter that a run with the default seed begins with."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pad = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=3, pad_token_id=pad, attn_implementation="eager", dtype=torch.float32
    )
    shape = model.score.weight.shape
    model.score.weight.data = torch.randn(shape, generator=torch.Generator().manual_seed(42)) / shape[1]
    if lora_r:
        torch.manual_seed(42)
        config = LoraConfig(task_type="SEQ_CLS", r=lora_r, lora_alpha=2 * lora_r, target_modules="all-linear")
        model = get_peft_model(model, config)
    return model.eval()


def transformers_loss(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def loss(model, rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return model(**batch, labels=torch.tensor([CLASSES.index(row["label"]) for row in rows])).loss

    return loss


def logits_of(classify, **arguments):
    """[texts, classes], by the pipeline's own names for them."""
    results = classify(TEXTS, top_k=None, function_to_apply="none", **arguments)
    scores = [{entry["label"]: entry["score"] for entry in result} for result in results]
    return torch.tensor([[of_text[name] for name in CLASSES] for of_text in scores])


def assert_gives_the_evaluation(logits, line):
    assert line["eval_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, LABELS).item(), abs=1e-5)
    predicted = logits.argmax(-1)
    assert line["eval_accuracy"] == pytest.approx((predicted == LABELS).double().mean().item())
    cells = Counter(zip(LABELS.tolist(), predicted.tolist(), strict=True))
    for (label, prediction), count in cells.items():
        assert line["confusion_matrix"][CLASSES[label]][CLASSES[prediction]] == count
    assert sum(map(len, line["confusion_matrix"].values())) == len(cells)
    f1 = [2 * cells[index, index] / ((index == LABELS).sum() + (predicted == index).sum()) for index in range(3)]
    assert line["eval_macro_f1"] == pytest.approx(float(sum(f1)) / 3)


@pytest.mark.parametrize(
    ("ranks", "lora_r", "family", "changes"),
    [
        (2, 0, "llama", {}),
        (1, 2, "llama", {}),
        pytest.param(1, 0, "llama", {}, marks=SLOW),
        pytest.param(2, 2, "llama", {"micro_batch_tokens": 12}, marks=SLOW),
        pytest.param(2, 0, "llama", {"layout": "padded"}, marks=SLOW),
        pytest.param(2, 0, "llama", {"sequence_parallel": 2}, marks=SLOW),
        pytest.param(2, 0, "gemma2", {}, marks=SLOW),
        pytest.param(2, 0, "qwen3_next", {"router_loss_weight": 0}, marks=SLOW),
        pytest.param(2, 0, "bloom", {}, marks=SLOW),
    ],
    ids=str,
)
def test_the_loss_and_the_updates_equal_transformers(flags, tmp_path, ranks, lora_r, family, changes):
    folder = tiny.save(tmp_path / "model", family, words=tiny.tokenizer(bos=True, pad="<pad>" if ranks == 2 else None))
    flags |= {"model_name": folder, "lora_r": lora_r} | changes
    output = train(ranks, **flags)
    assert ("packed, " in output) == (family != "bloom" and "layout" not in changes)
    noise = 1e-5 if family == "bloom" else 0
    plain.assert_follows(flags, starting_classifier(folder, lora_r), transformers_loss(folder), ROWS, noise=noise)


def test_the_export_gives_the_pipeline_the_logits_of_training(flags, tmp_path, charts):
    """GPT-2 has learned positions, and this tokenizer has no pad token and would pad on the left."""
    tokenizer = tiny.tokenizer(pad=None)
    tokenizer.padding_side = "left"
    model = tiny.save(tmp_path / "model", "gpt2", words=tokenizer)
    sources = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", ROWS[:4]), ("b", ROWS[4:]))]
    output = train(**flags | {"model_name": model, "eval_dataset": sources, "max_length": 7, "max_steps": 6})
    run = flags["output_dir"]
    last = metrics(run, "eval_loss")[-1]
    classify = pipeline("text-classification", str(run / "final"))
    assert list(classify.model.config.id2label.values()) == list(last["confusion_matrix"]) == CLASSES
    alone = logits_of(classify, truncation=True)
    assert_gives_the_evaluation(alone, last)
    assert torch.allclose(logits_of(classify, truncation=True, batch_size=6), alone, atol=1e-5)

    assert "truncated the text of" in output and "Confusion matrix of step 6" in output
    page = (run / "report.html").read_text()
    assert "Confusion matrix" in page and "&lt;b&gt;odd" in page and "<b>odd" not in page
    card = (run / "final" / "README.md").read_text()
    assert "pipeline_tag: text-classification" in card and "| 2 | `colour / size` |" in card
    assert "is a classifier" in zerotune("chat", run, status=2)


@SLOW
def test_an_adapter_and_its_merges_keep_the_classes(flags, tmp_path):
    model = tiny.save(tmp_path / "model", words=tiny.tokenizer(pad=None), pad_token_id=3)
    flags |= {"model_name": model, "eval_dataset": flags["dataset_name"], "lora_r": 2, "learning_rate": 1e-2}
    train(**flags | {"classes": CLASSES[::-1]})
    run = flags["output_dir"]
    last = metrics(run, "eval_loss")[-1]
    for source in (run, run / "final"):
        merged = tmp_path / f"merged_{source.name}"
        zerotune("export", source, merged, merge=True)
        assert_gives_the_evaluation(logits_of(pipeline("text-classification", str(merged)), batch_size=4), last)
        assert "text-classification" in (merged / "README.md").read_text()
        assert "is a classifier" in zerotune("chat", merged, status=2)

    [code] = re.findall("```python\n(.*?)```", (run / "final" / "README.md").read_text(), re.DOTALL)
    names = {"ADAPTER": str(run / "final")}
    exec(code, names)
    assert_gives_the_evaluation(logits_of(names["classify"], batch_size=4), last)

    train(1, **flags | {"model_name": run, "output_dir": tmp_path / "more", "lora_r": None})
    assert metrics(tmp_path / "more", "eval_loss")[0]["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-5)
    judged = {"dataset_name": tiny.write_jsonl(tmp_path / "answers.jsonl", tiny.rows("single", 3)), "objective": "ppo"}
    refusal = train(1, **judged, model_name=model, reward_model=run, output_dir=tmp_path / "ppo", status=2)
    assert "is not a model with one score" in refusal


@SLOW
def test_a_model_with_a_vision_tower_classifies_text(flags, tmp_path):
    vision.save(tmp_path / "model", "qwen3_5")
    vision.picture(0).save(tmp_path / "0.png")
    memes = tiny.write_jsonl(tmp_path / "memes.jsonl", [row | {"image": "0.png"} for row in ROWS])
    assert "has an image" in train(1, **flags | {"model_name": tmp_path / "model", "dataset_name": memes}, status=2)
    train(1, **flags | {"model_name": tmp_path / "model", "eval_dataset": flags["dataset_name"]})
    classify = pipeline("text-classification", str(flags["output_dir"] / "final"))
    assert_gives_the_evaluation(logits_of(classify, batch_size=4), metrics(flags["output_dir"], "eval_loss")[-1])


@SLOW
def test_the_adapter_of_a_language_model_must_be_merged_first(flags, files, tmp_path):
    train(1, **flags | {"dataset_name": files["single"], "lora_r": 2, "output_dir": tmp_path / "sft"})
    assert "Merge it first" in train(1, **flags | {"model_name": tmp_path / "sft"}, status=2)
    zerotune("export", tmp_path / "sft", tmp_path / "merged", merge=True)
    train(1, **flags | {"model_name": tmp_path / "merged", "eval_dataset": flags["dataset_name"]})
    classify = pipeline("text-classification", str(flags["output_dir"] / "final"))
    assert_gives_the_evaluation(logits_of(classify), metrics(flags["output_dir"], "eval_loss")[-1])


@SLOW
def test_pefts_own_classifier_merges(llama, tmp_path):
    model = starting_classifier(llama, lora_r=2)
    model.save_pretrained(tmp_path / "adapter")
    zerotune("export", tmp_path / "adapter", tmp_path / "merged", merge=True)
    ids = torch.tensor([[7, 8, 9, 3]])
    merged = plain.load(tmp_path / "merged", AutoModelForSequenceClassification)
    assert torch.allclose(merged(ids).logits, model(ids).logits, atol=1e-5)


@SLOW
def test_resuming_keeps_the_classes_and_notices_a_changed_label(flags, tmp_path):
    data = flags["dataset_name"]
    run = flags["output_dir"]
    flags |= {"eval_dataset": tiny.write_jsonl(tmp_path / "eval.jsonl", ROWS), "eval_steps": 2}
    train(1, **flags | {"output_dir": tmp_path / "unbroken"})
    train(**flags | {"max_steps": 2})
    assert "--classes" not in train(**flags | {"micro_batch_tokens": 9})
    assert column(run, "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=1e-4)
    assert column(run, "confusion_matrix") == column(tmp_path / "unbroken", "confusion_matrix")

    flags["max_steps"] = 5
    assert "--classes: was" in train(1, **flags, classes=CLASSES[::-1], status=2)
    tiny.write_jsonl(data, [ROWS[0] | {"label": "animal"}, *ROWS[1:]])
    assert "training data: was" in train(1, **flags, status=2)
    tiny.write_jsonl(data, [*ROWS, {"text": "yes", "label": "a new one"}])
    assert "'a new one' is none of the classes" in train(1, **flags, allow_changed_data=True, status=2)
    tiny.write_jsonl(data, [row for row in ROWS if row["label"] != CLASSES[0]])
    train(1, **flags, allow_changed_data=True)
    assert list(json.loads((run / "final" / "config.json").read_text())["id2label"].values()) == CLASSES


@SLOW
def test_a_trained_classifier_is_evaluated_and_trained_further_in_its_own_order(flags, tmp_path):
    data = flags["dataset_name"]
    run = flags["output_dir"]
    train(1, **flags | {"eval_dataset": data, "classes": CLASSES[::-1], "eval_steps": 2, "keep_best": True})
    last = metrics(run, "eval_loss")[-1]
    for target, more in ((run, {}), (run / "final", {}), (run / "final", {"eval_dataset": data})):
        output = zerotune("evaluate", target, ranks=2, output=tmp_path / "table.csv", **more)
        assert re.search(r"Confusion matrix of .*\nlabel \\ predicted +colour / size +animal", output)
        row = list(csv.DictReader((tmp_path / "table.csv").read_text(encoding="utf-8-sig").splitlines()))[-1]
        for name in ("eval_loss", "eval_accuracy", "eval_macro_f1"):
            assert float(row[name]) == pytest.approx(last[name], abs=1e-5)

    assert "has no classification head" in zerotune("evaluate", flags["model_name"], eval_dataset=data, status=2)

    one_class = tiny.write_jsonl(tmp_path / "one.jsonl", [row for row in ROWS if row["label"] == "animal"])
    further = {"model_name": run / "final", "dataset_name": one_class, "eval_dataset": data}
    for lora_r in (0, 2):
        train(1, **flags | further | {"output_dir": tmp_path / f"more_{lora_r}", "lora_r": lora_r})
        first = metrics(tmp_path / f"more_{lora_r}", "eval_loss")[0]
        assert first["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-5)
        assert list(first["confusion_matrix"]) == CLASSES[::-1]


def test_preview_shows_the_labels_and_plan_counts_the_head(flags, llama):
    given = {"model_name": llama, "dataset_name": flags["dataset_name"], "eval_fraction": 0}
    output = zerotune("preview", **given)
    assert "row 1, label 'animal'" in output and "3 classes, with their training examples: <b>odd</b> (3)" in output
    lines = [json.loads(line) for line in zerotune("preview", json=True, **given).splitlines() if line.startswith("{")]
    assert [line["label"] for line in lines] == [row["label"] for row in ROWS[:3]]
    parameters = sum(parameter.numel() for parameter in starting_classifier(llama).parameters())
    assert f"{parameters:,}" in zerotune("plan", **given)


def test_preview_names_the_class_that_a_number_stands_for(llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "cat", "label": 1}, {"text": "dog", "label": "no"}])
    output = zerotune("preview", model_name=llama, dataset_name=data, eval_fraction=0, classes=["no", "yes"])
    assert "label '1', which is the class 'yes':" in output and "label 'no':" in output


@pytest.mark.parametrize("eos", [None, pytest.param("</s>", marks=SLOW)])
def test_an_encoder_is_refused(flags, tmp_path, eos):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = AutoConfig.for_model("roberta" if eos else "bert", vocab_size=341, **sizes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "encoder")
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = eos
    tokenizer.mask_token = "<unk>"
    tokenizer.save_pretrained(tmp_path / "encoder")
    assert re.search("such as BERT.*decoder-only", train(1, **flags | {"model_name": tmp_path / "encoder"}, status=2))
