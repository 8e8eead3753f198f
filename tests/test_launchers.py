"""Through the real launchers, which are slow to start: only what forked ranks cannot show."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import plain
from tests.support.ranks import ROOT, column, free_port, words

ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def test_a_wheel_trains_under_deepspeed_beside_a_decoy(flags, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0].partition("-")[0] for name in wheel.namelist()} == {"zerotune"}
        wheel.extractall(tmp_path / "site")
    (tmp_path / "preprocess.py").write_text("raise SystemExit('the decoy was imported')")
    line = [
        Path(sys.executable).with_name("deepspeed"),
        "--num_accelerators",
        "2",
        "--master_port",
        str(free_port()),
        "--module",
        "zerotune",
    ]
    environment = os.environ | ON_CPU | {"PYTHONPATH": str(tmp_path / "site"), "CXX": "false"}
    demo_data = {"dataset_name": tmp_path / "site" / "zerotune" / "demo" / "pairs.jsonl", "deepspeed_config": None}
    done = subprocess.run(
        [*line, *words(**flags | demo_data)], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 2 x" in done.stdout and "packed" in done.stdout and done.stderr == ""
    assert len(column(flags["output_dir"], "loss")) == 4


def test_a_mistake_leaves_deepspeed_with_status_2_and_one_message(flags):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", "2", f"--master_port={free_port()}"]
    line = [*launcher, ROOT / "finetune.py", *words(**flags, batchsize=4)]
    done = subprocess.run(line, env=os.environ | ON_CPU, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and done.stderr.count("Did you mean --batch_size") == 1, done.stdout + done.stderr
    assert "Traceback" not in done.stderr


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
