"""A run from objects is the run from their files."""

import copy
import functools
import io
import json
import threading

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import zerotune
from tests.api.calls import program, without
from tests.checkpoint.runs import assert_same_run
from tests.support import plain, ranks, templates, tiny, vision
from zerotune import function_digests
from zerotune.api import loaded, stubs
from zerotune.model.structure.quantized import nf4_config


def assert_untouched(model, before):
    assert model.state_dict().keys() == before.state_dict().keys()
    ids = torch.arange(8)[None]
    assert torch.equal(model(ids).logits, before(ids).logits)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 10)
    model(ids, labels=ids).loss.backward()


def from_a_model_and_a_dataset(flags):
    model = AutoModelForCausalLM.from_pretrained(flags["model_name"])
    before = copy.deepcopy(model)
    objects = {
        "model": model,
        "tokenizer": AutoTokenizer.from_pretrained(flags["model_name"]),
        "train_dataset": datasets.Dataset.from_list(tiny.rows("single", 11)),
    }
    result = zerotune.train(**objects, **without(flags, "model_name", "dataset_name"))
    assert_untouched(model, before)
    assert result == flags["output_dir"] and not list(result.glob("starting_*"))
    assert [line["loss"] for line in result.history] == ranks.column(result, "loss")
    assert result.metrics["step"] == 4 and result.metrics["loss"] == result.history[-1]["loss"]
    plain.assert_same_weights(result.load_model().state_dict(), plain.load(result / "final").state_dict(), 0)


def test_a_loaded_model_and_a_dataset_give_the_run_of_their_files(flags, tmp_path):
    ranks.train(1, **flags | {"output_dir": tmp_path / "files"})
    program(from_a_model_and_a_dataset, flags)
    assert_same_run(flags["output_dir"], tmp_path / "files", 0)


def changed(folder, how):
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    if "weights" in how:
        model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    if "adapter" in how:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    return model


def from_a_changed_model(flags, how):
    model = changed(flags["model_name"], how)
    tokenizer = AutoTokenizer.from_pretrained(flags["model_name"])
    tokenizer.eos_token = "<|im_end|>"
    expected = copy.deepcopy(model)
    options = without(flags, "model_name")
    zerotune.train(model=model, tokenizer=tokenizer, **options | {"max_steps": 2})
    result = zerotune.train(model=changed(flags["model_name"], how), tokenizer=tokenizer, **options)
    assert_untouched(model, expected)

    folder = flags["output_dir"].with_name("tokenizer")
    tokenizer.save_pretrained(folder)
    plain.assert_same_steps(result, plain.train(expected, plain.sft(folder), tiny.rows("single", 11), flags))
    ids = torch.arange(8)[None]
    torch.testing.assert_close(result.load_model()(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)
    assert result.load_tokenizer().eos_token == "<|im_end|>"
    assert len(list(result.glob("starting_model_*"))) == ("weights" in how)

    next(model.parameters()).data += 1
    with pytest.raises(zerotune.UserError, match="belongs to a different run"):
        zerotune.train(model=model, tokenizer=tokenizer, **options | {"max_steps": 5})
    assert len(list(result.glob("starting_model_*"))) == ("weights" in how)


@pytest.mark.parametrize(
    "how", ["weights and an adapter", *(pytest.param(how, marks=pytest.mark.slow) for how in ("weights", "adapter"))]
)
def test_a_changed_model_trains_as_it_is_and_resumes_by_its_content(flags, how):
    assert program(from_a_changed_model, flags, how).count("Resuming from") == 1


def from_other_models(flags, how):
    folder = flags["model_name"]
    if how == "never stored":
        model = tiny.model(seed=3)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4_config(torch.float32, ["lm_head"]))
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    result = zerotune.train(
        model=model, tokenizer=AutoTokenizer.from_pretrained(folder), **without(flags, "model_name")
    )
    plain.assert_same_steps(result, plain.train(model.train(), plain.sft(folder), tiny.rows("single", 11), flags), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["never stored", "QLoRA"])
def test_other_models_train_as_they_are(flags, how):
    program(from_other_models, flags, how)


def loading_an_adapter(flags):
    result = zerotune.train(**flags)
    merged = zerotune.export(result, result.with_name("merged"), merge=True)
    model = result.load_model()
    expected = type(model.get_base_model()).from_pretrained(merged)
    ids = torch.tensor([[5, 6, len(result.load_tokenizer()) - 1, 7]] * 2)
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_a_loaded_adapter_has_its_new_tokens_its_context_and_its_head(flags, files, objective):
    flags |= {"objective": objective, "dataset_name": files["pair"], "lora_r": 2, "max_steps": 2}
    flags |= {"special_tokens": [f"<new{n}>" for n in range(40)], "rope_scaling": {"rope_type": "linear", "factor": 4}}
    program(loading_an_adapter, flags)


def classifying(flags):
    rows = [{"text": row["prompt"], "label": index % 3} for index, row in enumerate(tiny.rows("single", 11))]
    data = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["x", "b", "a"])).shuffle(0)
    result = zerotune.train(dataset=data, eval_dataset=data, **without(flags, "dataset_name"))
    model = result.load_model()
    assert model.config.id2label == {0: "x", 1: "b", 2: "a"}
    batch = result.load_tokenizer()(list(data["text"]), padding=True, return_tensors="pt")
    loss = model(**batch, labels=torch.tensor(list(data["label"]))).loss
    assert loss.item() == pytest.approx(result.metrics["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("rank", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_a_classifier_takes_the_names_of_a_datasets_classes(flags, rank):
    program(classifying, flags | {"lora_r": rank})


def with_a_frozen_layer(flags):
    model = AutoModelForCausalLM.from_pretrained(flags["model_name"])
    model.model.layers[0].requires_grad_(False)
    zerotune.train(model=model, **without(flags, "model_name"))
    plain.assert_follows(flags, model, plain.sft(flags["model_name"]), tiny.rows("single", 11))


def test_what_the_caller_has_frozen_stays_frozen(flags):
    program(with_a_frozen_layer, flags)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "qwen3_vl", "llava"])
def test_any_change_to_a_model_is_seen(tmp_path, family):
    sees = family in vision.FAMILIES
    folder = vision.save(tmp_path, family) if sees else tiny.save(tmp_path, family)
    model = vision.load(folder) if sees else AutoModelForCausalLM.from_pretrained(folder)

    def is_as_stored():
        return loaded.is_as_stored(model, model.state_dict(), None, False)

    assert is_as_stored()
    for tensor in list(model.parameters())[::5]:
        kept = tensor.data.clone()
        tensor.data.view(-1)[-1] += 0.01
        assert not is_as_stored()
        tensor.data = kept
    model.bfloat16()
    assert is_as_stored()
    model.generation_config.eos_token_id = 7
    assert not is_as_stored()


def previewed(llama, dataset, **options):
    return zerotune.preview(model=llama, dataset=dataset, rows=0, eval_fraction=0, **options).rows


def chats():
    return [{"messages": templates.agent_round(n, reasoning=False), "tools": templates.TOOLS} for n in range(3)]


def frame_from_parquet(rows, folder):
    pd.DataFrame(rows).to_parquet(folder / "rows.parquet")
    return pd.read_parquet(folder / "rows.parquet")


def transformed(rows, _):
    def fetch(batch):
        return {key: [rows[index][key] for index in batch["index"]] for key in rows[0]}

    return datasets.Dataset.from_dict({"index": range(len(rows))}).with_transform(fetch)


_FORMS = {
    "list": lambda rows, _: rows,
    "tuple": lambda rows, _: tuple(rows),
    "DataFrame": lambda rows, _: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "DataFrame from Parquet": frame_from_parquet,
    "Dataset": lambda rows, _: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "DatasetDict": lambda rows, _: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "Dataset with a transform": transformed,
}


@pytest.mark.parametrize("form", _FORMS)
@pytest.mark.parametrize("rows", [tiny.rows("labelled", 5), chats()], ids=["labelled", "tools"])
def test_rows_in_memory_give_the_tokens_of_their_file(tmp_path, llama, rows, form):
    template = {"chat_template": templates.source("qwen2_5")}
    expected = previewed(llama, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), **template)
    assert previewed(llama, _FORMS[form](rows, tmp_path), **template) == expected


def test_images_in_memory_are_those_of_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = vision.save(tmp_path / "model", "qwen3_vl")
    picture = vision.picture(0, (40, 16))
    picture.save("0.png")
    row = {"question": "what", "answer": "a cat", "image": "0.png"}
    [expected] = previewed(model, tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))[0]["sequences"]
    in_a_column = datasets.Dataset.from_list([row]).cast_column("image", datasets.Image())
    for rows in ([row], [row | {"image": picture}], in_a_column):
        [sequence] = previewed(model, rows)[0]["sequences"]
        assert sequence["input_ids"] == expected["input_ids"] and sequence["images"][0]["width"] == 40


@pytest.mark.parametrize("tail", [b"", bytes(range(256)) * 9], ids=["truncated", "garbled"])
def test_a_damaged_image_in_memory_is_a_bad_row_each_time(tmp_path, tail):
    model = vision.save(tmp_path / "model", "qwen3_vl")
    picture = vision.picture(0, (40, 16))
    picture.save(tmp_path / "0.png")
    damaged = Image.open(io.BytesIO((tmp_path / "0.png").read_bytes()[:60] + tail))
    rows = [{"question": "what", "answer": "a cat", "image": image} for image in (picture, damaged)]
    with pytest.raises(zerotune.UserError, match="row 1.*an image is damaged"):
        previewed(model, rows)
    assert len(previewed(model, rows, skip_bad_rows=True)) == 1


def test_a_frames_missing_cell_is_no_text(llama):
    rows = [{"instruction": "a", "input": "b", "output": "c"}, {"instruction": "d", "output": "e"}]
    assert previewed(llama, pd.DataFrame(rows)) == previewed(llama, rows)


def test_the_cache_follows_the_rows_and_all_that_a_preprocessor_reads(llama):
    rows = [{"q": "a", "n": np.int64(1)}]
    opening = ["b"]

    def ticket(row):
        return {"prompt": opening[0] + row["q"], "completion": str(row["n"])}

    seen = [previewed(llama, rows, preprocessor=ticket)]
    opening[0] = "c"
    seen.append(previewed(llama, rows, preprocessor=ticket))
    rows[0]["n"] = 2
    seen.append(previewed(llama, rows, preprocessor=ticket))
    plain_rows = [
        {"prompt": prompt, "completion": answer} for prompt, answer in (("ba", "1"), ("ca", "1"), ("ca", "2"))
    ]
    assert seen == [previewed(llama, [row]) for row in plain_rows]


def test_a_functions_digest_follows_its_code_and_not_its_cell():
    def digest(text, cell):
        names = {}
        exec(compile(text, cell, "exec"), names)
        return function_digests.of_code(functools.partial(names["f"], 1))

    text = "def f(a, b):\n    return [b in {'x', 'y'} for _ in range(2)]"
    assert digest(text, "one") == digest("\n\n" + text, "two") != digest(text.replace("'y'", "'z'"), "one")


REWARDS = '''
def length(completions, **_):
    return [len(json.dumps(completion)) for completion in completions]


def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number


class Game:
    def reset(self, **row):
        self.size = len(row["prompt"])

    def get_reward(self):
        return self.size
'''


def with_functions(flags):
    code = {"json": json}
    exec(REWARDS, code)
    zerotune.train(**flags, reward_funcs=[code["length"]], tools=code["double"], environment_factory=code["Game"])


def test_rewards_tools_and_environments_may_be_objects(flags, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import json\n" + REWARDS)
    flags |= {"max_steps": 2, "max_completion_length": 4, "num_generations": 2, "batch_size": 2}
    flags["model_name"] = tiny.save(tmp_path / "model", words=tiny.tokenizer(template=templates.source("qwen2_5")))
    named = {"reward_funcs": f"{file}:length", "tools": f"{file}:double", "environment": f"{file}:Game"}
    ranks.train(1, **flags | named | {"output_dir": tmp_path / "files"})
    program(with_functions, flags)
    assert_same_run(flags["output_dir"], tmp_path / "files", 0)
    assert ranks.metrics(flags["output_dir"])[0].keys() == ranks.metrics(tmp_path / "files")[0].keys()
    assert "was an object that the run was given" in ranks.train(
        1, output_dir=flags["output_dir"], max_steps=3, status=2
    )


def resuming(flags):
    rows = tiny.rows("single", 11)
    options = without(flags, "dataset_name") | {"eval_fraction": 0.2}
    zerotune.train(dataset=rows, **options | {"max_steps": 2})
    with pytest.raises(zerotune.UserError, match="training data: was"):
        zerotune.train(dataset=rows[::-1], **options)
    result = zerotune.train(dataset=pd.DataFrame(rows), **options)

    table = zerotune.evaluate(result, result.load_model())
    for name in (result / "step_4", result / "final"):
        assert table[str(name)]["eval_loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    folder = zerotune.export(result, result.with_name("half"), dtype="bf16")
    assert {tensor.dtype for tensor in plain.weights(folder).values()} == {torch.bfloat16}


def test_data_resumes_by_its_content_and_the_run_can_be_evaluated_without_it(flags):
    assert program(resuming, flags).count("Resuming from") == 1


def test_the_plan_gives_a_cost(llama):
    options = {"model": llama, "dataset": tiny.rows("single", 11), "price_per_gpu_hour": 2.5}
    plan = zerotune.plan(**options, gpu="H100", ranks=2)
    assert plan["ranks"] == 2 and plan["cost"] == [2.5 * hours for hours in plan["gpu_hours"]] and plan["cost"][0] > 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"hooks": [TrainerCallback()]}, "hooks has an object of type TrainerCallback"),
        ({"hooks": [zerotune.Hook]}, "hooks has the class Hook"),
        ({"model": torch.nn.Linear(1, 1)}, "model is an object of type Linear"),
        ({"tokenizer": object()}, "tokenizer is an object of type object"),
        ({"dataset": iter([])}, "dataset is an object of type list_iterator"),
        ({"dataset": {"prompt": ["a"]}}, "dataset is an object of type dict"),
        ({"dataset": []}, "dataset is empty"),
        ({"train_dataset": "a.jsonl"}, "dataset and train_dataset are the same option"),
        ({"reward_funcs": [3]}, "reward_funcs has an object of type int"),
        ({"reward_funcs": torch.nn.Linear(1, 1)}, "reward_model"),
        ({"peft_config": LoraConfig()}, "Pass lora_r"),
        ({"ranks": 0}, "ranks is the number of processes"),
    ],
)
def test_a_wrong_kind_of_object_is_refused_before_anything_is_written(tmp_path, llama, files, keywords, message):
    with pytest.raises(zerotune.UserError, match=message):
        zerotune.train(**{"model": llama, "dataset": files["single"], "output_dir": tmp_path / "run"} | keywords)
    assert not (tmp_path / "run").exists()


def test_the_keywords_for_editors_are_those_of_the_options():
    assert (ranks.ROOT / "zerotune/api/keywords.py").read_text() == stubs.module(), "run `make options`"


def from_an_iterable_dataset(flags):
    rows = datasets.Dataset.from_list(tiny.rows("single", 23))
    options = without(flags, "dataset_name", "output_dir")
    whole = zerotune.train(dataset=rows, output_dir=flags["output_dir"] / "whole", **options)
    endless = rows.to_iterable_dataset().repeat(None)
    streamed = zerotune.train(dataset=endless, output_dir=flags["output_dir"] / "streamed", **options)
    assert ranks.column(streamed, "loss") == ranks.column(whole, "loss")
    assert "stream" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_an_iterable_dataset_is_streamed(flags):
    assert "Data: streaming" in program(from_an_iterable_dataset, flags)
