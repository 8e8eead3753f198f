"""Training on chats that are trees, what the export says about stopping, and `zerotune chat`."""

import functools
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.checkpoint.test_released_runs import FIXTURES
from tests.support import plain, templates, tiny
from tests.support.ranks import Launch, column, command, train, zerotune
from tests.support.templates import agent_round, chat, said

AGENT_CHATS = [
    {"messages": [turn for number in range(row, 2 * row + 2) for turn in agent_round(number % 4)]} for row in range(3)
]
YES = [{"messages": chat(text, "yes")} for text in ("the cat", "a dog", "red bird", "one two")]


def save_with(folder, name, family="llama", **changes):
    words = templates.tokenizer(name)
    return tiny.save(folder, family, words, vocabulary=len(words), **changes)


def one_row_per_turn(tokenizer, turns, first=0):
    """Each assistant turn after its serving prompt, as transformers renders the two."""
    for index in range(first, len(turns)):
        if turns[index]["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(turns[:index], add_generation_prompt=True)["input_ids"]
            yield tokenizer.apply_chat_template(turns[: index + 1])["input_ids"][:-1], len(prompt)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(2, {}), (2, {"micro_batch_tokens": 500}), (1, {"micro_batch_tokens": 500, "layout": "padded"})],
)
def test_a_step_equals_plain_pytorch_on_one_row_per_turn(flags, tmp_path, ranks, changes):
    folder, data = save_with(tmp_path / "model", "qwen3"), tiny.write_jsonl(tmp_path / "chats.jsonl", AGENT_CHATS)
    flags |= {"model_name": folder, "dataset_name": data, "eval_dataset": data, "batch_size": 3, "max_steps": 2}
    train(ranks, **flags, **changes)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), plain.load(folder)

    def loss(model, rows):
        turns = [turn for row in rows for turn in one_row_per_turn(tokenizer, row["messages"])]
        return -torch.cat([plain.token_logps(model, *turn) for turn in turns]).mean()

    losses, norms = plain.train(model, loss, AGENT_CHATS, flags)
    plain.assert_same_steps(flags["output_dir"], (losses, norms))
    assert column(flags["output_dir"], "eval_loss")[0] == pytest.approx(losses[0], rel=1e-4)
    assert column(flags["output_dir"], "samples_seen") == [3, 6]


def test_a_chat_over_the_budget_is_split_and_its_router_loss_is_the_mean_over_its_sequences(flags, tmp_path):
    folder = save_with(tmp_path / "model", "qwen3", "mixtral")
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", AGENT_CHATS[2:])
    flags |= {"model_name": folder, "dataset_name": data, "batch_size": 1, "max_steps": 1}
    line = json.loads(zerotune("preview", json=True, **flags).splitlines()[0])
    model, sequences = plain.load(folder), [torch.tensor([one["input_ids"]]) for one in line["sequences"]]
    expected = torch.stack([model(ids, output_router_logits=True).aux_loss for ids in sequences]).mean().item()
    computed = []
    for budget in (4096, 1):
        train(2, **flags | {"output_dir": tmp_path / str(budget)}, micro_batch_tokens=budget)
        assert column(tmp_path / str(budget), "router_loss") == pytest.approx([expected], rel=1e-4)
        computed += column(tmp_path / str(budget), "computed_tokens")
    assert len(sequences) == 4 and computed[0] < computed[1] == sum(ids.numel() for ids in sequences)


def test_a_side_of_a_pair_sums_over_its_sequences(flags, tmp_path):
    folder, turns = save_with(tmp_path / "model", "qwen3"), AGENT_CHATS[0]["messages"]
    sides = {"chosen": turns[1:], "rejected": [said("assistant", "no"), *chat("a", "no")]}
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": turns[:1], **sides}])
    flags |= {"model_name": folder, "dataset_name": data, "batch_size": 1, "max_steps": 2}
    train(2, **flags, micro_batch_tokens=8)
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), plain.load(folder).requires_grad_(False)

    def margin(model):
        chosen, rejected = (
            sum(plain.token_logps(model, *turn).sum() for turn in one_row_per_turn(tokenizer, turns[:1] + side))
            for side in sides.values()
        )
        return chosen - rejected

    def loss(model, _):
        return -torch.nn.functional.logsigmoid(0.1 * (margin(model) - margin(reference)))

    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(folder), loss, [None], flags), 1e-3)


@pytest.mark.parametrize("objective", ["kto", "ppo", "csft"])
def test_labelled_chats_of_several_sequences_train_alike_on_any_budget(flags, tmp_path, objective):
    rows = [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:], "label": bool(index)}
        for index, row in enumerate(AGENT_CHATS[:2])
    ]
    flags |= {"model_name": save_with(tmp_path / "model", "qwen3"), "objective": objective, "max_steps": 2}
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "labelled.jsonl", rows)}
    for budget in (4096, 8):
        train(1, **flags | {"output_dir": tmp_path / str(budget)}, micro_batch_tokens=budget)
    assert column(tmp_path / "8", "loss") == pytest.approx(column(tmp_path / "4096", "loss"), rel=1e-3, abs=1e-5)


def _piped(text, line):
    import sys

    sys.stdin = io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape")), newline="\n")
    command(line)


def talk(text, *line, status=0):
    result = Launch(_piped, text, ["chat", *map(str, line)], ranks=1).finish()
    assert result.statuses == [status], result.output
    return result.output


def base_model(folder, tied=False):
    """It never saw its chat tokens, so their rows equal those of other unused tokens."""
    model = tiny.model(tie_word_embeddings=tied, vocabulary=400)
    with torch.no_grad():
        for weight in (model.lm_head.weight, model.get_input_embeddings().weight):
            weight[[3, 4, 5, *range(340, 400)]] = weight[5].clone()
    model.save_pretrained(folder)
    tiny.tokenizer(template=None).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_lora_teaches_a_base_model_to_stop_and_the_export_names_the_token(flags, tmp_path, tied):
    data, run = tiny.write_jsonl(tmp_path / "chats.jsonl", YES), flags["output_dir"]
    flags |= {"model_name": base_model(tmp_path / "base", tied), "dataset_name": data, "chat_template": "chatml"}
    flags |= {"lora_r": 8, "learning_rate": 1e-2, "max_steps": 30, "batch_size": 4}
    output = train(**flags | {"max_steps": 29}, sample_prompts=data, max_examples=4, checkpoint_epochs=29)
    assert "never trained the tokens <|im_start|>, <|im_end|>, so the adapter trains" in output
    assert "never trained" not in train(**flags)
    assert talk("the cat\n\na dog\n/clear\nred bird\n", run).splitlines()[::2] == ["yes", "yes"]

    zerotune("export", run, merged := tmp_path / "merged", merge=True)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.eos_token == "<|im_end|>" == AutoTokenizer.from_pretrained(run / "final").eos_token
    assert AutoConfig.from_pretrained(merged).eos_token_id == [5, 2]
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [2, 5]
    prompt = tokenizer.apply_chat_template(YES[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    answer = plain.load(merged).generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "yes<|im_end|>"


def test_a_model_that_knows_its_tokens_gets_a_plain_adapter(flags, tmp_path):
    train(1, **flags | {"dataset_name": tiny.write_jsonl(tmp_path / "chats.jsonl", YES), "max_steps": 1}, lora_r=2)
    assert not json.loads((flags["output_dir"] / "final/adapter_config.json").read_text())["trainable_token_indices"]


def test_added_reasoning_tags_survive_decoding_and_samples_work_with_their_rows(flags, tmp_path):
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat("a", "<think>one</think>two")}])
    flags |= {"dataset_name": data, "max_steps": 1, "special_tokens": ["<think>", "</think>", "<x>"]}
    train(**flags, lora_r=8, sample_prompts=data, sample_max_new_tokens=3)
    tokenizer = AutoTokenizer.from_pretrained(flags["output_dir"] / "final")
    ids = tokenizer("<think></think><x>")["input_ids"]
    assert len(ids) == 3 and tokenizer.decode(ids, skip_special_tokens=True) == "<think></think>"
    assert (flags["output_dir"] / "samples" / "samples_epoch_1.csv").exists()


def test_a_template_that_prints_eos_in_its_prompts_keeps_its_eos(flags, tmp_path):
    template = "{{ eos_token }}" + tiny.CHATML
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", YES)
    train(1, **flags | {"dataset_name": data, "max_steps": 1}, chat_template=template)
    tokenizer = AutoTokenizer.from_pretrained(final := flags["output_dir"] / "final")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("</s>", template)
    assert AutoConfig.from_pretrained(final).eos_token_id == [5, 2]


def test_another_models_template_brings_its_control_tokens(flags, tmp_path):
    templates.tokenizer("phi3").save_pretrained(other := tmp_path / "other")
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", YES)
    output = zerotune("preview", **flags | {"dataset_name": data}, chat_template=other)
    assert "<|assistant|>\n⟦yes<|end|>⟧" in output and "Stop tokens: <|end|> </s>" in output
    assert "does not exist" in zerotune("preview", **flags, chat_template="missing.jinja", status=2)


def test_a_stored_run_keeps_its_tokens_and_says_so(tmp_path, monkeypatch):
    """The first release learned a turn that says `"loss": false`, and knew nothing of a column of variables."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "ecbaaa1", tmp_path / "project"))
    rows = [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]
    tiny.write_jsonl(
        Path("chats.jsonl"), [{"messages": [one | {"loss": False} for one in row["messages"]]} for row in rows]
    )
    output = train(1, config="chat_sft/options.yaml", max_steps=3)
    assert "Resuming" in output and "--chat_sequences whole" in output
    assert "Resuming" in train(1, config="chat_sft/options.yaml")
    assert "nothing to train on" in train(1, config="chat_sft/options.yaml", output_dir="new", status=2)


def test_chat_takes_a_checkpoint_and_says_when_an_answer_does_not_end(flags, tmp_path):
    train(1, **flags | {"max_steps": 1})
    output = talk("the cat\n", flags["output_dir"] / "step_1", "--max_new_tokens", 3, "--system", "Be kind.")
    assert "no stop token within 3 tokens" in output
    assert "cannot be loaded" in zerotune("chat", tmp_path, status=2)


def test_chat_reads_a_windows_file_like_a_clean_one_and_names_mistakes(llama):
    line = (llama, "--max_new_tokens", 6, "--temperature", 0)
    assert talk("\ufeffthe cat\r\na dog\r\n", *line) == talk("the cat\na dog\n", *line)
    output = talk("/clera\n", *line, "--chat_template_kwargs", '{"enable_thinkng": false}')
    assert "/clera is not a command" in output and "no variable 'enable_thinkng'" in output
    assert "not UTF-8" in talk("caf\udce9\n", *line, status=2)


def test_a_template_is_read_out_of_a_json_file(flags, tmp_path):
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "chats.jsonl", YES)}
    template, file = "Note\n" + tiny.CHATML, tmp_path / "chat_template.json"
    expected = zerotune("preview", **flags, chat_template=template)
    for value in (template, [{"name": "default", "template": template}]):
        file.write_text(json.dumps({"chat_template": value}))
        assert zerotune("preview", **flags, chat_template=file) == expected
    file.write_text("{}")
    assert "a template under 'chat_template'" in zerotune("preview", **flags, chat_template=file, status=2)


def test_an_export_has_the_runs_template_variables_as_defaults(flags, tmp_path):
    flags |= {"model_name": save_with(tmp_path / "model", "qwen3"), "max_steps": 1}
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "chats.jsonl", YES)}
    train(1, **flags, chat_template_kwargs='{"enable_thinking": false}')
    exported = AutoTokenizer.from_pretrained(flags["output_dir"] / "final")
    prompt = functools.partial(exported.apply_chat_template, chat("a"), add_generation_prompt=True, tokenize=False)
    assert prompt().endswith("</think>\n\n") and prompt(enable_thinking=True).endswith("assistant\n")
