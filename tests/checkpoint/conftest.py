import shutil
from pathlib import Path

import pytest

from tests.support.ranks import train


@pytest.fixture
def epochs(flags):
    """Three shuffled epochs of three steps, on a falling rate."""
    return flags | {"no_shuffle": None, "max_steps": None, "num_train_epochs": 3, "lr_scheduler": "cosine", "warmup": 2}


@pytest.fixture(scope="package")
def finished_once(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(1, **base, output_dir=folder, checkpoint_steps=1, wandb_name="offline")
    return folder


@pytest.fixture
def finished(finished_once, flags):
    """A run with step_3 and step_4."""
    return Path(shutil.copytree(finished_once, flags["output_dir"], symlinks=True))
