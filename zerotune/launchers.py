"""Take this process's rank from `srun` or `mpirun`, which do not set the variables that torchrun and DeepSpeed set."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from zerotune.errors import UserError

_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
"""Those of Open MPI, and those of MPICH and Intel MPI, in the order of `_Task`'s fields."""
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PBS_JOBID", "LSB_JOBID")
_LOOPBACK = "127.0.0.1"
_FIRST_PORT = 20000
_PORTS = 10000
"""This range is below the one from which Linux gives out ports for outgoing connections."""


class _Task(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int


def first_host(node_list: str) -> str:
    """The first name in a list of Slurm's, such as gpu007 in `gpu[007-009,012],login1`."""
    without_ranges = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return without_ranges.partition(",")[0]


def tasks_by_node(counts: str) -> list[int]:
    """Expand Slurm's `8(x2),4` into 8, 8 and 4."""
    expanded = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        expanded += [int(tasks)] * int(nodes or 1)
    return expanded


def _slurm_task(environment: Mapping[str, str]) -> _Task | None:
    """A batch script and an interactive shell have a job's variables too, but each is a single process."""
    is_in_a_step = "SLURM_STEP_NUM_TASKS" in environment or int(environment.get("SLURM_PROCID", "0")) > 0
    if not is_in_a_step or "SLURM_PTY_PORT" in environment:
        return None
    world_size = int(environment.get("SLURM_STEP_NUM_TASKS") or environment["SLURM_NTASKS"])
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE") or str(world_size)
    node = int(environment.get("SLURM_NODEID", "0"))
    local_size = tasks_by_node(counts)[node]
    return _Task(int(environment["SLURM_PROCID"]), world_size, int(environment["SLURM_LOCALID"]), local_size)


def _task(environment: Mapping[str, str]) -> _Task | None:
    """MPI comes first, because within a Slurm job it starts its own daemons as Slurm's tasks."""
    for names in _MPI_VARIABLES:
        if all(name in environment for name in names):
            values = [int(environment[name]) for name in names]
            return _Task(*values)
    return _slurm_task(environment)


def _master_address(environment: Mapping[str, str], task: _Task, is_mpi: bool) -> str:
    if address := environment.get("MASTER_ADDR"):
        return address
    is_on_one_node = task.local_size == task.world_size
    if is_mpi and is_on_one_node:
        return _LOOPBACK
    nodes = environment.get("SLURM_JOB_NODELIST" if is_mpi else "SLURM_STEP_NODELIST")
    if nodes:
        return _LOOPBACK if is_on_one_node else first_host(nodes)
    launcher = "mpirun" if is_mpi else "srun"
    raise UserError(
        f"this process is task {task.rank} of {task.world_size} under {launcher}, and nothing "
        "says where the first one runs. Set MASTER_ADDR to its host for all tasks, or use torchrun or deepspeed."
    )


def _master_port(environment: Mapping[str, str]) -> str:
    if port := environment.get("MASTER_PORT"):
        return port
    # The tasks of one job must arrive at the same port, and two jobs on one node need different ones.
    job = " ".join(environment.get(name, "") for name in _JOB_IDS)
    return str(_FIRST_PORT + zlib.crc32(job.encode()) % _PORTS)


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would have set. There are none if it has, or if this process runs alone."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return {}
    try:
        task = _task(environment)
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(
            f"the variables of srun or mpirun are incomplete ({error}). Launch with torchrun or deepspeed."
        ) from None
    if task is None or task.world_size == 1:
        return {}
    is_mpi = any(local_rank in environment for _, _, local_rank, _ in _MPI_VARIABLES)
    return {
        "RANK": str(task.rank),
        "WORLD_SIZE": str(task.world_size),
        "LOCAL_RANK": str(task.local_rank),
        "LOCAL_WORLD_SIZE": str(task.local_size),
        "MASTER_ADDR": _master_address(environment, task, is_mpi),
        "MASTER_PORT": _master_port(environment),
    }


def adopt_rank() -> None:
    """Call this before anything reads the rank or the number of ranks."""
    os.environ.update(rank_variables(os.environ))
