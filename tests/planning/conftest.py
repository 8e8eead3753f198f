import functools

import pytest

from bench import synthetic
from zerotune.hardware import known_gpu
from zerotune.settings import request
from zerotune.training.resolve import resolve


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The flags for a real model's shape, with made-up data whose prompts and answers have this median length."""

    @functools.cache
    def write(shape, median=250, pairs=False):
        folder = tmp_path_factory.mktemp("shape")
        synthetic.write_model(folder, shape)
        synthetic.write_data(folder / "data.jsonl", pairs, median, rows=1200)
        names = {"model_name": folder, "tokenizer_name": folder / "tokenizer", "dataset_name": folder / "data.jsonl"}
        return {name: str(path) for name, path in names.items()}

    return write


@pytest.fixture
def job(inputs, tmp_path):
    def job(shape, ranks=8, gpu="h100", median=250, pairs=False, past=None, **options):
        values = options | inputs(shape, median, pairs) | {"output_dir": tmp_path}
        return resolve(request(values, ranks), known_gpu(gpu), node_size=8, past=past)

    return job
