"""Run zerotune's own training step at any size, as the first of several GPU ranks, on a machine without a GPU.

The ranks are a fake process group, and large tensors are never computed (see `bench.hollow`). Everything else is the
real code, zerotune's and DeepSpeed's, with the config, the attention operator and the kernels that a GPU would get.
"""

import contextlib
import functools
import io
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from bench.hollow import Hollow
from zerotune.attention import tree
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.startup import start_deepspeed
from zerotune.distributed.stop import StopRequest
from zerotune.engine import build
from zerotune.inference.frozen import RunModels
from zerotune.kernels import compiled, fp8
from zerotune.kernels.choice import AssumingChooser
from zerotune.model import selfcheck
from zerotune.model.heads import lm
from zerotune.model.loading.blueprint import skeleton
from zerotune.model.path import ForwardPath
from zerotune.model.transforms import offloading, recognize
from zerotune.options.resolved import ModelSpec
from zerotune.planning.job import Job
from zerotune.training.step import Trainer

T = TypeVar("T")
_CPU = torch.device("cpu")


class _LikeRanks(Ranks):
    def gather(self, value: T) -> list[T]:
        return [value] * self.count


def join(count: int) -> Ranks:
    """Become the first of this many ranks. A process can do so only once."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(count), "LOCAL_SIZE": "1"}
    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    start_deepspeed(_CPU)
    torch.set_num_threads(1)  # Only small tensors are computed, for which threads cost more than they give.
    return _LikeRanks(0, count, _CPU, None)


def write_empty_weights(folder: Path) -> None:
    """Sparse safetensors files, one for each tensor, since 4-bit loading needs files to read."""
    files = {}
    for name, parameter in skeleton(AutoConfig.from_pretrained(folder), ModelSpec(str(folder))).named_parameters():
        size = 2 * parameter.numel()
        header = json.dumps({name: {"dtype": "BF16", "shape": parameter.shape, "data_offsets": [0, size]}}).encode()
        header = header.ljust(8 * math.ceil(len(header) / 8))
        files[name] = f"{name}.safetensors"
        (folder / files[name]).write_bytes(struct.pack("<Q", len(header)) + header)
        os.truncate(folder / files[name], 8 + len(header) + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@contextlib.contextmanager
def as_on_a_gpu(mode: Hollow) -> Iterator[None]:
    """The start-up checks compare values, so their verdicts are given: the model packs, and every kernel wins."""
    backend = aot_autograd(fw_compiler=mode.as_compiled, decompositions=select_decomp_table())

    @functools.cache
    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False, fullgraph=True, backend=backend)

    with (
        patch.object(selfcheck, "choose_path", lambda *_: ForwardPath("sdpa", ("torch-flash",), True, True)),
        # The audit only maps the files, whose tensors would be counted as if they were on the device.
        patch("zerotune.model.loading.load.audited_config", lambda form, config, *_: config),
        patch.object(build, "_chooser", lambda setup, _: AssumingChooser(setup.execution.kernels)),
        patch.object(compiled, "_compiled", compile_function),
        patch.object(recognize, "norm_kind", mode.computing()(recognize.norm_kind)),
        patch.object(recognize, "is_plain_rotary", mode.computing()(recognize.is_plain_rotary)),
        patch.object(fp8, "EMULATED_ON", set()),
        patch.dict(lm.CHUNK_ELEMENTS, cpu=lm.CHUNK_ELEMENTS["cuda"]),
        patch.dict(lm.CHUNK_TOKENS, cpu=lm.CHUNK_TOKENS["cuda"]),
        patch.dict(tree.GROUP_ELEMENTS, cpu=tree.GROUP_ELEMENTS["cuda"]),
        patch.object(offloading, "new_block", functools.partial(mode.on_host, offloading.new_block)),
        patch.dict(lm.ALIGNMENT, cpu=lm.ALIGNMENT["cuda"]),
        mode,
    ):
        yield


def load(job: Job, ranks: Ranks) -> Trainer:
    """The job's model with its engine. Call it within `as_on_a_gpu`. Any reference log-probs are zeros."""
    objective = job.objective
    models = RunModels(objective, job.setup, job.corpus, job.order, ranks, StopRequest(None), cache=None)
    with contextlib.redirect_stdout(io.StringIO()):
        loaded = build.build(job.setup, ranks, objective.needs.outputs, job.settings.optimizer_spec, False)
    if objective.needs.reference:
        examples = job.corpus.examples(job.order.visited())
        models.reference_logps = {example.digest: np.zeros(example.targets, np.float32) for example in examples}
    return Trainer(loaded.runner, objective, models, seed=0)
