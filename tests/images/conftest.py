import functools

import pytest

from tests.support import tiny, vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family, seed=0: vision.save(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder with the pictures, and with a file of each kind of row."""
    folder = tmp_path_factory.mktemp("pictures")
    for kind in ("single", "pair", "labelled", "prompt"):
        tiny.write_jsonl(folder / f"{kind}.jsonl", vision.rows(folder, kind))
    return folder
