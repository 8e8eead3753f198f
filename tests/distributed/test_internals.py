"""What zerotune assumes of other libraries, and what it leaves behind in them."""

import atexit
import contextlib
import csv
import gc
import logging
import pkgutil
from pathlib import Path

import pytest
import torch

import zerotune
from tests.support.ranks import Launch, command, words

STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"


def with_a_moved_method(line):
    del pkgutil.resolve_name(STAGE_3).checkpoint_event_epilogue
    command(line)


def with_a_moved_buffer(line):
    optimizer = pkgutil.resolve_name(STAGE_3)
    construct = optimizer.__init__

    def renaming(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.master_groups = vars(self).pop("fp32_partitioned_groups_flat")

    optimizer.__init__ = renaming
    command(line)


@pytest.mark.parametrize(
    ("release", "missing", "not_reached"),
    [
        (with_a_moved_method, "checkpoint_event_epilogue", "Data:"),
        (with_a_moved_buffer, "fp32_partitioned_groups_flat", "Model:"),
    ],
)
def test_a_deepspeed_whose_internals_have_moved_fails_at_the_start(flags, release, missing, not_reached):
    result = Launch(release, words(**flags), ranks=1).finish()
    assert result.statuses == [1] and f"{missing}, which zerotune needs" in result.output, result.output
    assert not_reached not in result.output


def process_state():
    from deepspeed import ops
    from deepspeed.accelerator import get_accelerator
    from deepspeed.comm import comm
    from transformers.models.llama import modeling_llama

    return {
        "rotary": modeling_llama.apply_rotary_pos_emb,
        "fp16": get_accelerator().is_fp16_supported,
        "ops": "__compatible_ops__" in vars(ops),
        "collectives": "zerotune" in getattr(getattr(comm.cdb, "all_gather_function", None), "__module__", ""),
        "csv": csv.field_size_limit(),
    }


def training_twice(options):
    states = [process_state()]

    class During(zerotune.Hook):
        def before_step(self, step):
            states.append(process_state())

    for steps in (1, 2):
        with torch.compiler.set_stance("force_eager"):
            zerotune.train(**options | {"max_steps": steps}, hooks=[During()])
        assert process_state() == states[0]
    for during in states[1:]:
        assert all(during[name] != states[0][name] for name in ("rotary", "collectives", "fp16"))
    assert states[1]["csv"] != states[0]["csv"]


def test_patches_hold_during_each_run_and_are_undone_after_it(flags, tmp_path):
    (tmp_path / "d.csv").write_text(f"prompt,completion\n{tmp_path.name},yes\nb,no\n")
    options = flags | {"dataset_name": tmp_path / "d.csv", "kernels": "compiled", "precision": "fp16"}
    result = Launch(training_twice, options, ranks=1).finish()
    assert result.statuses == [0], result.output


def logging_to(file, options):
    logger = logging.getLogger("zerotune")
    logger.handlers = [logging.FileHandler(file)]
    logger.setLevel(logging.WARNING)
    zerotune.train(**options)


def test_a_program_can_route_the_messages(flags, tmp_path):
    flags |= {"max_steps": 1, "save_only_model": True, "apply_chat_template": True}
    result = Launch(logging_to, tmp_path / "log", flags, ranks=1).finish()
    assert (result.statuses, result.output) == ([0], "")
    assert (tmp_path / "log").read_text().startswith("with --save_only_model")
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def gloo_workers():
    names = []
    for file in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # Another thread may end meanwhile.
            names.append(file.read_text().strip())
    return names.count("pt_gloo_runloop")


def training_and_exiting(options):
    zerotune.train(**options)
    gc.collect()
    before = gloo_workers()
    atexit._run_exitfuncs()
    assert gloo_workers() == before - 2


def test_the_threads_of_the_last_collective_end_before_python_shuts_down(flags):
    result = Launch(training_and_exiting, flags | {"max_steps": 1}).finish()
    assert result.statuses == [0, 0], result.output
