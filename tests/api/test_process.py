"""What a call leaves behind in its process."""

import gc
import os
import random
import signal
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import zerotune
from tests.api.calls import program
from tests.support import tiny


def libraries_functions():
    """Every function and class that the libraries' modules, and the classes that DeepSpeed patches, have now."""
    owners = {
        name: module for name, module in sys.modules.items() if name.startswith(("torch", "transformers.mod", "peft"))
    }
    owners |= {kind.__name__: kind for kind in (torch.Tensor, torch.nn.Module, torch.nn.Linear, torch.nn.Embedding)}
    return {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in list(vars(owner).items())
        if callable(value)
    }


def live_tensors():
    gc.collect()
    return sum(tensor.numel() for tensor in gc.get_objects() if issubclass(type(tensor), torch.Tensor))


class Interrupting(zerotune.Hook):
    def before_training(self, control):
        self.control = control

    def before_step(self, step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def leaving_nothing(flags):
    functions = libraries_functions()
    generators = (random.getstate(), torch.get_rng_state().tolist())
    threads = threading.active_count()
    tensors = live_tensors()
    hook = Interrupting()
    with pytest.raises(zerotune.Stopped) as stopped:  # A notebook keeps the latest error, with all of its frames.
        zerotune.train(**flags, hooks=hook)
    assert live_tensors() - tensors < 1000, stopped
    zerotune.train(**flags)
    assert live_tensors() - tensors < 1000
    now = libraries_functions()
    changed = [name for name, function in functions.items() if now.get(name) is not function]
    # DeepSpeed wraps this one once in a process, to catch an error of older versions of PyTorch.
    assert set(changed) <= {"torch.distributed.distributed_c10d._new_process_group_helper"}, changed
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators
    assert not dist.is_initialized() and not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & set(os.environ)
    assert threading.active_count() <= threads + 1, threading.enumerate()  # tqdm has one for all of its bars.


def test_a_run_leaves_no_weights_patch_or_process_group(flags):
    program(leaving_nothing, flags)


def ten_runs(flags):
    sizes = []
    for index in range(10):
        zerotune.train(**flags | {"output_dir": flags["output_dir"] / str(index)})
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    print("MiB:", [size >> 20 for size in sizes])
    assert sizes[-1] < 1.05 * sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", "pair"])
def test_ten_runs_end_with_the_memory_of_the_second(flags, files, tmp_path, charts, kind):
    model = tiny.save(tmp_path / "model", hidden_size=512, intermediate_size=2048)
    flags |= {"model_name": model, "dataset_name": files[kind], "deepspeed_config": "zero3", "max_steps": 2}
    print(program(ten_runs, flags, timeout=600).splitlines()[-1])
