"""Which devices a run gets, and what its ending means."""

import signal

import pytest

from zerotune.errors import UserError
from zerotune.sweep.processes import ending_of
from zerotune.sweep.slots import describe_gpus, make_slots


def machine(*used_mib, environment=None):
    """nvidia-smi lists the GPUs in the opposite order to PyTorch's."""
    uuids = [f"uuid-{number}" for number in range(len(used_mib))]
    lines = [f"GPU-{uuid}, {mib}" for uuid, mib in zip(uuids, used_mib, strict=True)]
    return describe_gpus(uuids, "\n".join(reversed(lines)), environment or {})


def devices(slots):
    return [slot.variables()["CUDA_VISIBLE_DEVICES"] for slot in slots]


def test_idle_gpus_form_slots_and_a_busy_one_is_left_alone(capsys):
    gpus = machine(0, 40960, 3, 400, "[N/A]", 0)
    assert devices(make_slots(gpus, None, ranks=2, most=9, cores=None)) == ["0,2", "3,4"]
    assert "memory is in use on GPU 1 (40.00 GiB)" in capsys.readouterr().err
    assert devices(make_slots(gpus, None, ranks=1, most=2, cores=None)) == ["0", "2"]


def test_a_run_stays_within_the_gpus_that_the_sweep_was_given():
    gpus = machine(0, 9000, 0, environment={"CUDA_VISIBLE_DEVICES": "7,5,GPU-uuid-2"})
    assert devices(make_slots(gpus, None, ranks=1, most=9, cores=None)) == ["7", "GPU-uuid-2"]
    assert devices(make_slots(gpus, ["5", "7"], ranks=2, most=9, cores=None)) == ["5,7"]


@pytest.mark.parametrize(
    ("used", "chosen", "message"),
    [
        ((0, 9000), None, "needs 2 idle GPUs, and memory is in use on GPU 1"),
        ((0,), None, "this machine shows 1"),
        ((0, 0), ["0", "0"], "--gpus names 1"),
        ((0, 0), ["0", "2"], r"--gpus 2 is not among the visible GPUs \(0, 1\)"),
        ((), ["0"], r"visible GPUs \(none\)"),
    ],
)
def test_too_few_gpus_are_refused(used, chosen, message):
    with pytest.raises(UserError, match=message):
        make_slots(machine(*used), chosen, ranks=2, most=9, cores=None)


def test_runs_side_by_side_divide_the_cores():
    assert [slot.variables() for slot in make_slots([], None, 2, most=3, cores=16)] == [{"OMP_NUM_THREADS": "2"}] * 3
    assert [slot.variables() for slot in make_slots([], None, 2, most=1, cores=16)] == [{}]


LOST = "error: rank 0 lost another rank.\n"


@pytest.mark.parametrize(
    ("status", "output", "was_asked", "state", "problem"),
    [
        (1, "error: the loss is not finite at step 7, on row 3.", False, "diverged", "at step 7"),
        (2, "step 1\nerror: no such file.\n", False, "failed", "no such file."),
        (1, f"Traceback:\n  f()\n[rank1]: KeyError: 'x'\n{LOST}", False, "failed", "KeyError: 'x'"),
        (-signal.SIGKILL, LOST, False, "failed", "out of memory"),
        (-signal.SIGSEGV, "", False, "failed", "Segmentation fault"),
        (75, "", False, "unfinished", ""),
        (-signal.SIGTERM, "", True, "unfinished", ""),
    ],
)
def test_an_ending_is_told_from_the_status_and_the_output(status, output, was_asked, state, problem):
    ending = ending_of(status, output, was_asked)
    assert ending.state == state and problem in ending.problem
