"""Claiming a device. This machine's own answer about CUDA is replaced, since no machine has every fault."""

import os
import warnings

import pytest
import torch

from tests.support.ranks import Launch, command, words
from zerotune.distributed import device, gloo

OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040)."
NO_KERNELS = "Tesla V100 with CUDA capability sm_70 is not compatible with the current PyTorch installation."


def train_with_a_faulty_gpu(fault, line):
    def is_available():
        if fault == OLD_DRIVER:
            warnings.warn(fault, stacklevel=1)
        return fault != OLD_DRIVER

    def start(*_):
        if fault == NO_KERNELS:
            warnings.warn(fault, stacklevel=1)
        raise RuntimeError("CUDA error: it does not start")

    del os.environ["DS_ACCELERATOR"], os.environ["CUDA_VISIBLE_DEVICES"]
    torch.cuda.is_available, torch.cuda.device_count = is_available, lambda: 1
    torch.cuda.init = torch.cuda.set_device = start
    command(line)


@pytest.mark.parametrize("fault", [OLD_DRIVER, NO_KERNELS], ids=["old driver", "no kernels"])
def test_a_gpu_that_cannot_be_used_stops_the_run_with_pytorchs_explanation(flags, fault):
    result = Launch(train_with_a_faulty_gpu, fault, words(**flags), ranks=1).finish()
    assert result.statuses == [2] and "Data:" not in result.output and "Traceback" not in result.output
    assert fault in result.output and "DS_ACCELERATOR=cpu" in result.output


@pytest.mark.parametrize(
    ("environment", "threads"),
    [({}, 4), ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "a"}, 4), ({"OMP_NUM_THREADS": "1"}, None)],
)
def test_ranks_share_the_cores_unless_the_user_has_chosen(monkeypatch, environment, threads):
    chosen = [None]
    monkeypatch.setattr(os, "environ", environment | {"LOCAL_WORLD_SIZE": "2"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(device.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    device._share_cores()
    assert chosen[-1] == threads


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("ib", "ib0"), ("=eth1", "eth1"), ("=eth", None), ("^lo,docker,eth", "ib0"), ("^ib", "eth10"), ("lo", "lo")],
)
def test_gloo_takes_the_interface_that_nccl_is_given(setting, chosen):
    assert gloo.choose_interface(setting, ["lo", "docker0", "eth10", "eth1", "ib0"]) == chosen


def test_gloo_follows_nccl_only_where_it_has_no_setting_of_its_own(monkeypatch):
    for own, expected in (({}, "lo"), ({"GLOO_SOCKET_IFNAME": "eth7"}, "eth7")):
        monkeypatch.setattr(os, "environ", own | {"NCCL_SOCKET_IFNAME": "=lo"})
        gloo.set_interface(has_several_nodes=False)
        assert os.environ["GLOO_SOCKET_IFNAME"] == expected
