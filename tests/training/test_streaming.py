"""Streaming runs on real ranks."""

import pytest

from tests.support import tiny
from tests.support.ranks import column, metrics, train, zerotune

LORA = {"lora_r": 2, "learning_rate": 1e-2}


def streaming(flags, tmp_path, name="streamed"):
    return flags | {"streaming": True, "shuffle_buffer": 7, "output_dir": tmp_path / name}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("single", {}),
        ("pair", {"objective": "dpo"}),
        ("pair", {"objective": "dpo", **LORA}),
        pytest.param(
            "single", {"objective": "distill", "teacher_model": ..., "teacher_top_k": 4}, marks=pytest.mark.slow
        ),
        pytest.param("pair", {"objective": "dpo", "ref_model": ...}, marks=pytest.mark.slow),
        pytest.param("labelled", {"objective": "kto"}, marks=pytest.mark.slow),
        pytest.param("labelled", {"objective": "ppo", **LORA}, marks=pytest.mark.slow),
        pytest.param("pair", {"objective": "reward"}, marks=pytest.mark.slow),
    ],
    ids=["sft", "dpo", "dpo with lora", "distill", "dpo with a reference", "kto", "ppo", "reward"],
)
def test_in_file_order_a_streamed_run_equals_one_that_tokenizes_first(flags, tmp_path, kind, options):
    other = tiny.save(tmp_path / "other", seed=1)
    flags |= {name: other if value is ... else value for name, value in options.items()}
    flags |= {
        "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(kind, 23)),
        "eval_dataset": tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.rows(kind, 3, seed=1)),
    }
    train(**flags)
    train(**streaming(flags, tmp_path))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(tmp_path / "streamed", key) == pytest.approx(column(tmp_path / "run", key), rel=1e-4)
    assert len(set(column(tmp_path / "run", "loss"))) == 4


def test_a_resume_is_exact_and_takes_the_same_rows_on_another_number_of_ranks(flags, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for seed in range(3):
        tiny.write_jsonl(data / f"{seed}.jsonl", tiny.rows("pair", 12, seed))
    flags |= {"dataset_name": data, "no_shuffle": None, "eval_fraction": 0.1, "max_steps": 9, "checkpoint_steps": 3}
    whole = streaming(flags, tmp_path, "whole") | {"keep_checkpoints": 3}
    assert "the stream begins again" in train(**whole)

    for ranks in (2, 1):
        output = tmp_path / str(ranks)
        train(ranks, **whole | {"output_dir": output, "resume_from": whole["output_dir"] / "step_3"})
        assert column(output, "tokens") == column(whole["output_dir"], "tokens")
        assert column(output, "loss") == pytest.approx(column(whole["output_dir"], "loss"), rel=1e-4)
    weights = [(folder / "final" / "model.safetensors").read_bytes() for folder in (tmp_path / "2", tmp_path / "whole")]
    assert weights[0] == weights[1]


@pytest.mark.slow
def test_a_bad_row_deep_in_the_stream_costs_no_step(flags, tmp_path):
    rows = tiny.rows("single", 6000)
    rows[5500] = {"prompt": "no answer"}
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 1400, "max_steps": 4}
    flags = streaming(flags, tmp_path) | {"shuffle_buffer": 1400, "max_length": 4, "max_prompt_length": 2}
    assert "row 5500 (line 5501)" in zerotune("train", ranks=2, status=2, **flags)
    assert [path.name for path in flags["output_dir"].glob("step_*")] == ["step_2"]

    said = train(output_dir=flags["output_dir"], skip_bad_rows=True)
    assert "Resuming from" in said and "in the stream, skipped 1 bad row" in said
    assert column(flags["output_dir"], "step") == [1, 2, 3, 4]


def test_sampling_resumes_in_the_middle_of_a_cycle(flags, tmp_path):
    (tmp_path / "reward.py").write_text("def length(completions, **_):\n    return list(map(len, completions))\n")
    prompts = [{"prompt": row["prompt"]} for row in tiny.rows("single", 30)]
    flags |= {
        "dataset_name": tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts),
        "reward_funcs": f"{tmp_path / 'reward.py'}:length",
        "batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 4,
        "steps_per_generation": 2,
        "max_steps": 6,
    }
    train(1, **flags)
    streamed = streaming(flags, tmp_path)
    train(1, **streamed | {"max_steps": 3})
    train(1, **streamed)
    assert column(streamed["output_dir"], "reward") == column(flags["output_dir"], "reward")
    assert column(streamed["output_dir"], "grad_norm") == column(flags["output_dir"], "grad_norm")


@pytest.mark.slow
def test_a_late_minus_one_is_not_dropped_until_the_user_lists_the_classes(flags, tmp_path):
    labels = [0, 1] * 2600 + [-1] * 2600  # Whole buffers are left without an example.
    rows = [{"text": "cat", "label": label} for label in labels]
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 1300, "max_steps": 5}
    flags = streaming(flags, tmp_path) | {"shuffle_buffer": 1300}
    said = zerotune("train", status=2, **flags)
    assert "has the label -1" in said and "resume with --classes 0 1" in said

    said = train(1, output_dir=flags["output_dir"], classes=["0", "1"])
    assert "Resuming from" in said and "2,600" in said
    assert column(flags["output_dir"], "step") == [1, 2, 3, 4, 5]

    # The run remembers that they were listed, over any number of resumes.
    output = tmp_path / "listed"
    train(1, **flags | {"output_dir": output, "max_steps": 1}, classes=["0", "1"])
    train(1, output_dir=output, max_steps=2)
    assert "2,600" in train(1, output_dir=output, max_steps=5)


@pytest.mark.slow
def test_later_rows_are_held_against_what_the_first_ones_have_decided(flags, tmp_path):
    rows = [{"text": "the cat", "label": "ab"[index % 2]} for index in range(5100)]
    rows[5010]["text"] = " the cat" * 9
    rows[5090]["label"] = "c"
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 1010, "max_steps": 7}
    said = zerotune("train", status=2, **streaming(flags, tmp_path) | LORA | {"shuffle_buffer": 1010})
    assert "row 5010 has" in said and "the memory was planned for" in said
    assert "row 5090: the label 'c' is none of the classes" in said


@pytest.mark.slow
def test_the_other_commands_read_a_streaming_run(flags, tmp_path):
    flags = streaming(flags, tmp_path) | {"eval_fraction": 0.2}
    assert "--max_steps" in zerotune("train", status=2, **flags | {"max_steps": None})
    assert "those of the first rows" in zerotune("preview", **flags | {"max_steps": None})
    assert "--max_steps" in zerotune("plan", status=2, **flags | {"max_steps": None})
    assert "those of the first rows" in zerotune("plan", **flags)
    assert "tokens" in train(1, **flags | {"max_steps": None, "bench_start": 1, "bench_steps": 2})
    train(1, **flags)
    trained = metrics(flags["output_dir"], "eval_loss")[-1]["eval_loss"]
    assert f"{trained:.4f}" in zerotune("evaluate", flags["output_dir"])
    assert "streamed examples per step" in (flags["output_dir"] / "final" / "README.md").read_text()
