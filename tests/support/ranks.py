"""Run the real command line on real ranks, forked from a process that has done the imports."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ |= {"WANDB_MODE": "offline", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# No test may find the developer's token, with which an upload would reach the real hub.
os.environ |= {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "", "HF_TOKEN_PATH": os.devnull}
DRAWS_CHARTS = "TEST_DRAWS_CHARTS"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


def free_port():
    """A port below the range of outgoing connections, one of which could take it before rank 0 listens."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def words(**flags):
    """Keyword arguments as a command line."""
    line = []
    for name, value in flags.items():
        if value is not None and value is not False:
            line += [
                f"--{name}",
                *([] if value is True else map(str, value) if isinstance(value, list) else [str(value)]),
            ]
    return line


def _rank(environment, log, function, args):
    os.environ.update(environment)
    # The hub's library reads its address as it is imported. With a token, that must be the stand-in's.
    constants = sys.modules.get("huggingface_hub.constants")
    assert not (environment["HF_TOKEN"] and constants) or environment["HF_ENDPOINT"] == constants.ENDPOINT
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # The ranks share the log, in which unbuffered output would mix the words of their lines.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)
    faulthandler.register(signal.SIGUSR2)
    # The report's charts take a third of a tiny run, so a forked rank draws them only for the `charts` fixture.
    if "zerotune.report.charts" in sys.modules and DRAWS_CHARTS not in environment:
        mock.patch("zerotune.report.charts.draw", return_value=[]).start()
    function(*args)
    sys.stdout.flush()


def command(line):
    from zerotune.cli import main

    main(line)


@dataclass
class Result:
    statuses: list
    output: str


class Launch:
    """Unlike a launcher it kills nobody when a rank fails: each must end by itself."""

    def __init__(self, function, *args, ranks=2, environment=None):
        descriptor, self.log = tempfile.mkstemp(suffix=".log")
        os.close(descriptor)
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared = {**os.environ, "DS_ACCELERATOR": "cpu", **shared, **(environment or {})}
        # The fork server's libraries have chosen the CPU and the hub's address, and CUDA does not survive a fork.
        may_fork = shared["DS_ACCELERATOR"] == "cpu" and "HF_ENDPOINT" not in (environment or {})
        assert not shared["HF_TOKEN"] or shared["HF_ENDPOINT"].startswith("http://127.0.0.1:")
        context = _FORKS if may_fork else multiprocessing.get_context("spawn")
        self.processes = [
            context.Process(
                target=_rank, args=(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, self.log, function, args)
            )
            for rank in range(ranks)
        ]
        # A spawned process imports the function's module before `_rank` runs, so it must start with the environment.
        with mock.patch.dict(os.environ, {} if may_fork else shared):
            for process in self.processes:
                process.start()

    @property
    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def wait_for(self, condition, timeout=120):
        """False if the run ended first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if not self.alive:
                return False
            assert time.monotonic() < deadline, self.finish(0).output
            time.sleep(0.0005)
        return True

    def finish(self, timeout=180):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        if hung := [process for process in self.processes if process.is_alive()]:
            for process in hung:  # each writes where it is stuck
                os.kill(process.pid, signal.SIGUSR2)
                time.sleep(0.5)
        for process in self.processes:
            process.kill()
            process.join()
        output = Path(self.log).read_text()
        os.unlink(self.log)
        assert not hung, f"a rank hung:\n{output}"
        return Result([process.exitcode for process in self.processes], output)


def zerotune(*line, ranks=1, status=0, environment=None, **flags):
    """Run a command to its end, check every rank's status, and return what they printed."""
    if isinstance(environment, str):  # It is the flag, and not a dict of variables.
        flags["environment"], environment = environment, None
    result = Launch(command, [*map(str, line), *words(**flags)], ranks=ranks, environment=environment).finish()
    assert result.statuses == [status] * ranks, result.output
    assert "Traceback" not in result.output, result.output
    return result.output


def train(ranks=2, **flags):
    return zerotune("train", ranks=ranks, **flags)


def uncompiled_command(line):
    """The fused kernels' own functions, without the minute that a CPU takes to compile them."""
    import torch

    with torch.compiler.set_stance("force_eager"):
        command(line)


def train_uncompiled(ranks, **flags):
    result = Launch(uncompiled_command, ["train", *words(**flags)], ranks=ranks).finish()
    assert result.statuses == [0] * ranks and "Traceback" not in result.output, result.output
    return result.output


def metrics(folder, key="loss"):
    """The lines of metrics.jsonl that have this key."""
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if key in line]


def column(folder, key):
    return [line[key] for line in metrics(folder, key)]
