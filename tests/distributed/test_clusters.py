"""Ranks under srun and mpirun, the interface between nodes, and ranks that hang."""

import os
import signal
import socket
import time

import psutil
import pytest

from tests.checkpoint.runs import steps_in
from tests.support import plain, tiny
from tests.support.ranks import Launch, command, free_port, words
from tests.support.stuck import stuck_in
from zerotune import UserError
from zerotune.distributed import gloo
from zerotune.launchers import rank_variables

IN_A_JOB = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "20", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
IN_A_STEP = IN_A_JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[007,009],spare",
}


def under_open_mpi(rank, size, local_size):
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    values = (rank, size, rank % local_size, local_size)
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in zip(names, values, strict=True)}


def test_a_task_of_slurms_finds_its_place_and_the_first_task():
    found = rank_variables(IN_A_STEP | {"SLURM_PROCID": "17", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"})
    assert found.pop("MASTER_PORT") == rank_variables(IN_A_STEP)["MASTER_PORT"]
    expected = {"RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    assert found == expected | {"MASTER_ADDR": "rack2-gpu007"}
    assert rank_variables(IN_A_STEP | {"SLURM_JOB_ID": "78"})["MASTER_PORT"] != rank_variables(IN_A_STEP)["MASTER_PORT"]


@pytest.mark.parametrize(
    "environment", [{}, IN_A_JOB, IN_A_STEP | {"SLURM_PTY_PORT": "1"}, IN_A_STEP | {"RANK": "3", "WORLD_SIZE": "8"}]
)
def test_a_batch_script_a_shell_and_a_launchers_rank_are_left_alone(environment):
    assert rank_variables(environment) == {}


def test_tasks_that_cannot_find_each_other_are_refused():
    with pytest.raises(UserError, match="Set MASTER_ADDR"):
        rank_variables(under_open_mpi(3, size=4, local_size=2))


def as_a_task(launcher, port, line):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    of_slurm = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "here"}
    os.environ |= of_slurm if launcher == "srun" else under_open_mpi(int(rank), 2, 2)
    os.environ["MASTER_PORT"] = str(port)
    command(line)


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
@pytest.mark.slow
def test_two_tasks_train_as_one_run(flags, launcher):
    result = Launch(as_a_task, launcher, free_port(), words(**flags)).finish()
    assert result.statuses == [0, 0] and result.output.count(" on 2 x ") == 1, result.output
    plain.assert_follows_sft(flags)


def test_gloo_avoids_the_loopback_address_of_the_hosts_own_name(monkeypatch):
    interfaces = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth0": ["10.1.2.3"]}
    assert gloo.interface_towards("127.0.0.1", interfaces) == "lo"
    as_in_debians_hosts_file = [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.1.1", 1))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: as_in_debians_hosts_file)
    assert gloo.interface_towards("node0", interfaces) == "eth0"


def report_environment():
    from zerotune.distributed.startup import join

    join()
    print(os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"])


def test_several_nodes_get_an_interface_and_ordered_communicators():
    assert Launch(report_environment).finish().output.count("lo 1\n") == 2


def test_ranks_that_cannot_connect_are_told_of_the_interface(flags):
    result = Launch(command, words(**flags), environment={"GLOO_SOCKET_IFNAME": "nosuch0"}).finish(60)
    assert result.statuses == [1, 1] and "Traceback" not in result.output, result.output
    assert "cannot connect to the others" in result.output and "name it in GLOO_SOCKET_IFNAME" in result.output


def test_a_rank_that_hangs_is_named_and_the_run_ends_with_its_last_step_saved(flags, tmp_path):
    result = Launch(stuck_in, "step", tmp_path / "stuck", words(**flags, hang_minutes=0.1)).finish(60)
    assert result.statuses == [1, 1] and steps_in(flags["output_dir"]) == [3], result.output
    assert result.output.count("rank 0 is in stuck (stuck.py") == 2


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_rank_that_vanishes_without_closing_its_sockets_ends_the_run(flags, victim):
    launch = Launch(command, words(**flags | {"max_steps": 10**6}, checkpoint_steps=2, hang_minutes=0.1))
    assert launch.wait_for(lambda: steps_in(flags["output_dir"]))
    psutil.Process(launch.processes[victim].pid).send_signal(signal.SIGSTOP)
    launch.processes[1 - victim].join(60)
    launch.processes[victim].kill()
    result = launch.finish(1)
    assert result.statuses[1 - victim] == 1
    assert victim == 0 or "has not answered" in result.output


def with_slow_layers(line):
    """The first rank takes a second for each pass through a layer, as it would on a very long row."""
    from zerotune.attention import tree

    def attend(*args, own=tree._attend):
        time.sleep(len(args[1].query) > 50)
        return own(*args)

    tree._attend = attend
    command(line)


@pytest.mark.slow
def test_waiting_for_a_rank_whose_layers_are_slow_is_no_hang(flags, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a\n", "completion": "the cat " * 60}])
    flags |= {"model_name": tiny.save(tmp_path / "model", num_hidden_layers=6), "dataset_name": rows, "max_steps": 1}
    result = Launch(with_slow_layers, words(**flags, lora_r=2, hang_minutes=0.1)).finish()
    assert result.statuses == [0, 0] and "has not moved" not in result.output, result.output


def on_slow_storage(line):
    """The second rank takes eight seconds to write its file, in many pieces."""
    from zerotune.checkpoint import saver

    def slowly(pieces):
        for part in (part for piece in pieces for part in piece.chunk(16)):
            time.sleep(0.5 * (os.environ["RANK"] == "1"))
            yield part

    own = saver.Saver._reporting
    saver.Saver._reporting = lambda self, pieces: own(self, slowly(pieces))
    command(line)


def test_a_save_that_takes_longer_than_a_hang_is_left_to_finish(flags):
    result = Launch(on_slow_storage, words(**flags, hang_minutes=0.08)).finish(60)
    assert result.statuses == [0, 0] and "has not moved" in result.output, result.output
