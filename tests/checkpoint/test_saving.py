"""Saves in the background, and streamed ones."""

import os
import shutil
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from tests.checkpoint.runs import assert_same_run, steps_in, stop
from tests.support.ranks import Launch, column, command, train, words, zerotune
from zerotune import disk
from zerotune.checkpoint import shards
from zerotune.checkpoint.snapshot import Snapshot, Streamer
from zerotune.checkpoint.stored import Checkpoint
from zerotune.distributed import host_memory
from zerotune.distributed.optimizer_state import _Dequantized

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), st.integers(0, 40)), max_size=6), st.integers(1, 9), st.integers(1, 99)
)
def test_pieces_and_their_snapshot_make_a_safetensors_file(layout, eighths, block):
    tensors = [(torch.arange(length) % 7).to(dtype) for dtype, length in layout]
    buffers = [shards.Buffer([], {"weight": tensor}) for tensor in tensors]
    pieces = list(shards.serialize(buffers, 8 * eighths))
    content = torch.cat(pieces).numpy().tobytes()
    assert all(len(piece) <= 8 * eighths for piece in pieces[1:]) and len(content) == shards.file_size(buffers)
    loaded = load(content)
    assert all(torch.equal(loaded[f"{index}.weight"], tensor) for index, tensor in enumerate(tensors))
    snapshot = Snapshot(torch.device("cpu"))
    snapshot.blocks = list(torch.empty(len(content) + 50, dtype=torch.uint8).split(block))
    assert torch.cat(snapshot.take(pieces)).numpy().tobytes() == content
    assert b"".join(part.numpy().tobytes() for part in Streamer(snapshot.device, block)(pieces)) == content


def test_whole_pages_and_a_ragged_end_make_one_file(tmp_path):
    content = torch.arange(5000, dtype=torch.int32).view(torch.uint8)
    with (tmp_path / "file").open("wb", buffering=0) as file:
        for part in Streamer(torch.device("cpu"), 8192)([content]):
            disk.write_past_cache(file, part.numpy().data)
    assert (tmp_path / "file").read_bytes() == content.numpy().tobytes()


def test_8bit_moments_are_dequantized_a_piece_at_a_time():
    from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise

    values, state = quantize_blockwise(torch.randn(1000, generator=torch.manual_seed(0)), blocksize=256)
    pieces = list(shards.serialize([shards.Buffer([], {"m": _Dequantized(values, state.absmax, state.code)})], 1024))
    assert len(pieces) == 5
    assert torch.equal(load(torch.cat(pieces).numpy().tobytes())["0.m"], dequantize_blockwise(values, state))


def with_a_slow_disk(line, run):
    """The second rank's write of step 3 begins only when training is two steps further."""
    from zerotune.checkpoint import commit

    def late(folder, name, pieces, write=commit._write):
        while "step_" in folder.name and name == "rank_1.safetensors" and len(column(run, "loss")) < 5:
            assert not (run / "step_3").exists()
            time.sleep(0.02)
        return write(folder, name, pieces)

    commit._write = late
    command(line)


def test_training_goes_on_during_a_save_which_holds_its_own_step(flags, tmp_path):
    flags |= {"keep_checkpoints": 9, "checkpoint_steps": 3, "max_steps": 6}
    train(**flags | {"output_dir": tmp_path / "streamed", "background_save": "false"})
    result = Launch(with_a_slow_disk, words(**flags), flags["output_dir"]).finish(60)
    assert result.statuses == [0, 0], result.output
    for name in ("step_3/rank_0.safetensors", "step_3/rank_1.safetensors", "final/model.safetensors"):
        assert (flags["output_dir"] / name).read_bytes() == (tmp_path / "streamed" / name).read_bytes()
    assert column(flags["output_dir"] / "step_3", "step") == [1, 2, 3]


def telling_of_allocations(line):
    allocate = Snapshot._allocate

    def telling(snapshot, size):
        if size:
            print(f"allocated by {threading.current_thread().name}", flush=True)
        return allocate(snapshot, size)

    Snapshot._allocate = telling
    command(line)


@pytest.mark.parametrize(("every", "allocations"), [(2, 1), (100, 0)])
def test_a_snapshots_memory_is_allocated_by_the_writer_and_only_if_a_save_is_near(flags, every, allocations):
    result = Launch(telling_of_allocations, words(**flags, checkpoint_steps=every), ranks=1).finish(60)
    assert result.statuses == [0], result.output
    assert result.output.count("allocated by") == result.output.count("allocated by checkpoint-writer") == allocations


def short_of_memory(line):
    if os.environ["RANK"] == "1":
        host_memory.available_bytes = lambda: 1000
    command(line)


def test_without_room_for_a_snapshot_on_one_rank_all_stream(flags):
    result = Launch(short_of_memory, words(**flags, checkpoint_steps=2)).finish(60)
    assert result.statuses == [0, 0] and result.output.count("no room for a snapshot") == 1, result.output
    assert result.output.index("step_2\n") < result.output.index("step 3/4")
    assert Checkpoint(flags["output_dir"] / "step_2").fault() is None


@pytest.mark.parametrize(
    ("membership", "mount", "names"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_a_parent_cgroup_bounds_the_available_memory(tmp_path, membership, mount, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:cpu,cpuacct:/\n{membership}\n")
    for group, limit in (("job", "1000"), ("job/step", "max")):
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True)
        for name, content in zip((*names[:2], "memory.stat"), (limit, "900", f"{names[2]} 50"), strict=True):
            (folder / name).write_text(content + "\n")
    assert host_memory.available_bytes(tmp_path) == 150


def test_save_only_model_is_a_third_of_the_size_and_says_what_a_resume_loses(flags, finished_once):
    flags |= {"save_only_model": True}
    stop(3, flags, ranks=1)
    small, whole = (run / "step_3" / "rank_0.safetensors" for run in (flags["output_dir"], finished_once))
    assert small.stat().st_size == pytest.approx(whole.stat().st_size / 3, rel=0.03)
    assert "step_3 was saved with --save_only_model: a resume keeps" in train(**flags)
    assert column(flags["output_dir"], "loss") == pytest.approx(column(finished_once, "loss"), rel=1e-5)
    with pytest.raises(AssertionError):
        assert_same_run(flags["output_dir"], finished_once, 1e-5)


@pytest.mark.parametrize("changes", [{"learning_rate": 1e39}, {"learning_rate": 1e5, "precision": "fp16"}])
def test_weights_that_the_last_update_made_not_finite_are_not_saved(flags, config, changes):
    flags |= {"max_steps": 1, "deepspeed_config": config(fp16={"initial_scale_power": 4})}
    output = train(**flags | changes, status=1)
    assert output.count("the weights are not finite after step 1") == 1
    assert not steps_in(flags["output_dir"]) and not (flags["output_dir"] / "final").exists()


def on_a_disk_of(size, run, line):
    """The disk has this many bytes, and holds nothing but the run."""
    from zerotune.planning import host

    def usage(_):
        used = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
        return shutil._ntuple_diskusage(size, used, max(0, size - used))

    host.shutil.disk_usage = usage
    command(line)


def test_a_disk_without_room_is_refused_and_a_dead_saves_leftovers_make_room(finished, flags):
    size = sum(path.stat().st_size for path in finished.rglob("*") if path.is_file())
    line, checkpoint = words(**flags | {"max_steps": 5}), (finished / "step_4" / "rank_0.safetensors").stat().st_size
    result = Launch(on_a_disk_of, size + checkpoint // 2, finished, line, ranks=1).finish()
    assert result.statuses == [2] and "need at least" in result.output and "Model:" not in result.output
    shutil.copytree(finished / "step_4", finished / ".step_5.partial")
    result = Launch(on_a_disk_of, size + checkpoint * 11 // 10, finished, line, ranks=1).finish()
    assert result.statuses == [0] and steps_in(finished) == [4, 5], result.output


def test_an_evaluation_after_the_save_joins_the_checkpoint_under_a_checksum(flags, files):
    train(1, **flags | {"eval_dataset": files["single"], "max_steps": 1})
    checkpoint = Checkpoint(flags["output_dir"] / "step_1")
    assert (
        checkpoint.state()["observed"] and checkpoint.metrics() == (flags["output_dir"] / "metrics.jsonl").read_bytes()
    )
    manifest = checkpoint.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("eval_loss", "eval_lost"))
    assert "does not match its checksum" in zerotune("export", checkpoint.path, flags["output_dir"] / "x", status=2)
