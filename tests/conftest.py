import json
import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")  # So that a failed comparison there shows its numbers.

from tests.support import ranks, tiny  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu-tests-on-cpu", action="store_true", help="run the GPU tests' own logic without a GPU")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.keywords and not (torch.cuda.is_available() or config.getoption("--gpu-tests-on-cpu")):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["ZEROTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Eleven rows of each kind: steps of 5, 5 and 1, so the last leaves a rank idle."""
    folder = tmp_path_factory.mktemp("data")
    return {
        kind: tiny.write_jsonl(folder / f"{kind}.jsonl", tiny.rows(kind, 11)) for kind in ("single", "pair", "labelled")
    }


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    """A shipped DeepSpeed config with changes.

    No tensor stays whole under ZeRO-3, so no bug hides there, and gathered weights are kept for reuse, as on a GPU.
    """
    folder = tmp_path_factory.mktemp("configs")

    def write(name="zero3", zero=None, **changes):
        content = json.loads((ranks.ROOT / "ds_configs" / f"{name}.json").read_text()) | changes
        content["zero_optimization"] |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 10**9,
            "sub_group_size": 6000,
            **(zero or {}),
        }
        path = folder / f"{len(list(folder.iterdir()))}.json"
        path.write_text(json.dumps(content))
        return path

    return write


@pytest.fixture(scope="session")
def base(llama, files, config):
    """Flags that `plain.train` can follow. The larger epsilon keeps Adam from magnifying rounding errors."""
    return {
        "model_name": llama,
        "dataset_name": files["single"],
        "deepspeed_config": config(),
        "batch_size": 5,
        "max_steps": 4,
        "no_shuffle": True,
        "eval_fraction": 0,
        "learning_rate": 1e-3,
        "lr_scheduler": "constant",
        "warmup": 0,
        "weight_decay": 0.1,
        "adam_eps": 1e-5,
    }


@pytest.fixture
def charts(monkeypatch):
    """The test's runs draw the charts of their reports."""
    monkeypatch.setenv(ranks.DRAWS_CHARTS, "1")


@pytest.fixture
def flags(base, tmp_path):
    return base | {"output_dir": tmp_path / "run"}
