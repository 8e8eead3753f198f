"""zerotune overwrites or deletes only what it can prove that it wrote."""

import json
import shutil
from pathlib import Path

import pytest

from tests.checkpoint.runs import snapshot, steps_in
from tests.support import plain, tiny
from tests.support.ranks import column, train, zerotune
from zerotune import disk, ownership


def exported_step(folder):
    return json.loads((folder / "zerotune.json").read_text())["step"]


def test_extending_a_run_keeps_what_the_user_added_or_changed(finished, flags):
    theirs = {
        "final/README.md": "my card",
        "final/other_run/step_1/weights.bin": "another run",
        "final/generation_config.json": '{"temperature": 0.7}',
        "step_3/model/config.json": "{}",
    }
    for name, content in theirs.items():
        (finished / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).write_text(content)
    (finished / "final" / "link").symlink_to(flags["model_name"])
    assert "already finished" in train(1, **flags) and not list(finished.glob("kept_from_*"))
    output = train(1, **flags | {"max_steps": 5})
    assert f"They are now in {finished}/kept_from_final" in output and exported_step(finished / "final") == 5
    assert {name: (finished / f"kept_from_{name}").read_text() for name in theirs} == theirs
    assert len(list((finished / "kept_from_final").iterdir())) == 4
    assert (finished / "kept_from_final" / "link").resolve() == flags["model_name"]


def test_an_export_with_no_list_of_files_is_kept_whole(finished, flags):
    """The first release wrote no list."""
    origin = json.loads((finished / "final" / "zerotune.json").read_text())
    del origin["files"]
    (finished / "final" / "zerotune.json").write_text(json.dumps(origin))
    weights = plain.weights(finished / "final")
    assert "already finished" in train(1, **flags) and not list(finished.glob("kept_from_*"))
    train(1, **flags | {"max_steps": 5})
    plain.assert_same_weights(plain.weights(finished / "kept_from_final"), weights, 0)


OWN_FILES = {
    "metrics.jsonl": '{"step": 1, "loss": 2.0}\n',
    "run.json": '{"format_version": 7}',
    "report.html": "<title>mine</title>",
}


@pytest.mark.parametrize("measuring", [False, True])
def test_the_users_files_with_our_names_are_moved_aside_and_ours_are_not(flags, files, measuring):
    run = flags["output_dir"]
    if measuring:
        flags |= {"bench_start": 0, "bench_steps": 1, "profile_start": 0, "profile_steps": 1}
        theirs = OWN_FILES | {"bench.json": "[]", "trace.json": '{"traceEvents": []}'}
    else:
        flags |= {"sample_prompts": files["single"], "sample_max_new_tokens": 1, "max_steps": 1}
        theirs = OWN_FILES | {
            "samples/samples_epoch_0.jsonl": "[]\n",
            "samples/samples_epoch_1.csv": "prompt,response\na,b\n",
            "samples/samples_epoch_1.jsonl": '{"prompt": "a", "response": "b"}\n',
        }
    for name, content in theirs.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(content)
    assert train(1, **flags).count("was not written by this run") == len(theirs)
    assert {name: (run / name).with_name(f"other_{Path(name).name}").read_text() for name in theirs} == theirs
    assert "was not written" not in train(1, **flags | {"max_steps": 2})


@pytest.mark.parametrize("changes", [{}, {"bench_start": 0, "bench_steps": 1}])
def test_a_run_refuses_to_overwrite_its_own_data(flags, files, changes):
    flags["output_dir"].mkdir()
    data = Path(shutil.copy(files["single"], flags["output_dir"] / "metrics.jsonl"))
    assert "is an input of this run" in train(1, **flags | changes | {"dataset_name": data}, status=2)
    assert data.read_bytes() == files["single"].read_bytes()


@pytest.mark.parametrize("inside", [".", "runs/first"])
def test_a_run_inside_its_data_folder_does_not_read_its_own_files(flags, files, tmp_path, inside):
    (data := tmp_path / "data").mkdir()
    shutil.copy(files["single"], data)
    flags |= {
        "dataset_name": data,
        "output_dir": data / inside,
        "sample_prompts": files["single"],
        "eval_fraction": 0.2,
    }
    here = {"environment": {"ZEROTUNE_CACHE": str(data / "cache")}, "sample_max_new_tokens": 1}
    train(1, **flags | here | {"max_steps": 2})
    zerotune("export", flags["output_dir"], data / "exported")
    zerotune("evaluate", flags["output_dir"], environment=here["environment"])
    assert "Resuming" in train(1, **flags | here)
    assert column(flags["output_dir"], "step")[-1] == 4


def test_final_may_be_a_link_to_another_disk(flags, tmp_path):
    flags["output_dir"].mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (flags["output_dir"] / "final").symlink_to(elsewhere)
    for steps in (1, 2):
        train(1, **flags | {"max_steps": steps})
        assert (flags["output_dir"] / "final").is_symlink() and exported_step(elsewhere) == steps


def test_an_empty_folder_is_filled_and_not_replaced(finished, tmp_path):
    """A mount point cannot be renamed."""
    (tmp_path / "mount" / "lost+found").mkdir(parents=True)
    inode = (tmp_path / "mount").stat().st_ino
    zerotune("export", finished, tmp_path / "mount")
    assert (tmp_path / "mount").stat().st_ino == inode
    names = {path.name for path in (finished / "final").iterdir()}
    assert {path.name for path in (tmp_path / "mount").iterdir()} == {"lost+found", *names}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_weights_that_are_missing_from_final_are_exported_again(finished, finished_once, flags, damage):
    damage(finished / "final" / "model.safetensors")
    train(1, **flags)
    plain.assert_same_weights(plain.weights(finished / "final"), plain.weights(finished_once / "final"), 0)
    assert steps_in(finished) == [3, 4]


def test_a_failed_atomic_write_changes_nothing(tmp_path):
    tiny.write_jsonl(tmp_path / "file", [1])
    before = snapshot(tmp_path)
    with pytest.raises(KeyError), disk.replacing(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyError
    assert snapshot(tmp_path) == before


def test_what_the_user_appended_to_our_files_is_kept(finished, flags):
    notes = {"metrics.jsonl": '{"step": 4, "my_bleu": 0.3}\n', "report.html": "<!-- my note -->"}
    for name, note in notes.items():
        (finished / name).write_text((finished / name).read_text() + note)
    train(1, **flags | {"max_steps": 5})
    assert all((finished / f"other_{name}").read_text().endswith(note) for name, note in notes.items())
    shutil.copytree(finished / "step_5", finished / "my_copy")
    assert all(ownership.is_output(finished / name, finished) for name in ("other_metrics.jsonl", "my_copy/state.json"))


def test_a_relative_link_still_leads_to_the_earlier_export_once_it_is_moved_aside(finished, flags, tmp_path):
    (finished / "final").rename(tmp_path / "store")
    (finished / "final").symlink_to("../store")
    assert "was a link to" in train(1, **flags | {"max_steps": 1, "override_checkpoints": True})
    assert [exported_step(finished / name) for name in ("previous/final", "final")] == [4, 1]
