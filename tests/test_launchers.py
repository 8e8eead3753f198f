"""Through the real launchers, which are slow to start: only what forked ranks cannot show."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support import plain
from tests.support.ranks import ROOT, column, free_port, words
from zerotune.checkpoint.stored import checkpoints_in

ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def deepspeed():
    return [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", "2", f"--master_port={free_port()}"]


@pytest.mark.slow
def test_a_wheel_trains_under_deepspeed_beside_a_decoy(flags, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0].partition("-")[0] for name in wheel.namelist()} == {"zerotune"}
        # An editable install would supply whatever the wheel lacks, so the run below cannot show that it is whole.
        files = [path for path in (source / "zerotune").rglob("*.*") if path.suffix != ".pyc"]
        assert {str(path.relative_to(source)) for path in files} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    (tmp_path / "preprocess.py").write_text("raise SystemExit('the decoy was imported')")
    line = [*deepspeed(), "--module", "zerotune"]
    environment = os.environ | ON_CPU | {"PYTHONPATH": str(tmp_path / "site"), "CXX": "false"}
    demo_data = {"dataset_name": tmp_path / "site" / "zerotune" / "demo" / "pairs.jsonl", "deepspeed_config": None}
    demo_data |= {"apply_chat_template": True}
    done = subprocess.run(
        [*line, *words(**flags | demo_data)], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 2 x" in done.stdout and "packed" in done.stdout and done.stderr == ""
    assert len(column(flags["output_dir"], "loss")) == 4


@pytest.mark.slow
def test_a_mistake_leaves_deepspeed_with_status_2_and_one_message(flags):
    line = [*deepspeed(), ROOT / "finetune.py", *words(**flags, batchsize=4)]
    done = subprocess.run(line, env=os.environ | ON_CPU, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and done.stderr.count("Did you mean --batch_size") == 1, done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_two_torchrun_nodes_train_save_and_resume(flags):
    for steps in (2, 4):
        meeting = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        script = [ROOT / "finetune.py", *words(**flags | {"max_steps": steps})]
        lines = [
            [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node_rank={node}", *script]
            for node in range(2)
        ]
        nodes = [
            subprocess.Popen(line, env=os.environ | ON_CPU, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            for line in lines
        ]
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "Resuming" in outputs[0]
    plain.assert_follows_sft(flags)


@pytest.mark.parametrize("phase", ["sampling", "step", "evaluation"])
@pytest.mark.slow
def test_ctrl_c_behind_a_pipe_leaves_a_checkpoint_before_deepspeed_kills_the_ranks(flags, files, tmp_path, phase):
    """As in `deepspeed ... 2>&1 | tee log`: the terminal signals the whole group, and tee is the first to go."""
    script, marker = tmp_path / "endless.py", tmp_path / "stuck"
    script.write_text(
        f"import sys\nfrom tests.support.stuck import stuck_in\nstuck_in({phase!r}, {str(marker)!r}, sys.argv[1:])"
    )
    flags |= {"eval_dataset": files["single"], "eval_steps": 3, "sample_prompts": files["single"]}
    line = [*deepspeed(), script, *words(**flags, sample_max_new_tokens=2)]
    launcher = subprocess.Popen(
        line, env=os.environ | ON_CPU, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    tee = subprocess.Popen(["tee", tmp_path / "log"], stdin=launcher.stdout, stdout=subprocess.DEVNULL)
    launcher.stdout.close()
    try:
        while not marker.exists():
            assert launcher.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.1)
        started = psutil.Process(launcher.pid).children(recursive=True)
        tee.kill()
        tee.wait()
        os.killpg(launcher.pid, signal.SIGINT)
        psutil.wait_procs(started, timeout=90)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
    (checkpoint,) = checkpoints_in(flags["output_dir"])
    assert checkpoint.step == 3 and checkpoint.fault() is None
