"""One rank's part of the server sampler, without a trainer, and what plain PyTorch says it must return."""

import contextlib

import pytest
import torch

from tests.support import tiny
from zerotune.data.needs import Sampling
from zerotune.episodes.turn import StopRule
from zerotune.inference.server import detection
from zerotune.inference.server.connection import Connection
from zerotune.inference.server.policy import ServedPolicy
from zerotune.inference.server.turns import TurnSampler
from zerotune.inference.server.versions import Series

VOCABULARY = 341
WORDS = tiny.tokenizer()
PROMPT = WORDS.encode("the cat sees a")
NO_STOPS = StopRule([])


@contextlib.asynccontextmanager
async def connected(url, folder, stops=NO_STOPS, timeout=5, is_adapter=False, **sampling):
    connection = Connection(url, timeout)
    async with connection.client:
        dialect = detection.dialect_of(connection, await detection.base_model(connection))
        policy = ServedPolicy(dialect, Series(folder, Series.new_name()), is_adapter)
        yield TurnSampler(policy, Sampling(1, 16, **sampling), stops, VOCABULARY)


@torch.no_grad()
def all_logps(model, ids, temperature=1.0):
    """[completion, vocabulary]"""
    logits = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logps(model, ids, temperature=1.0):
    return all_logps(model, ids, temperature)[range(len(ids)), ids].tolist()


def assert_sampled_from(model, completion, temperature=1.0):
    assert completion.logps == pytest.approx(logps(model, completion.ids, temperature), abs=1e-4)


def assert_ends_by_the_rule(completion, stops, limit):
    ends = [stops.has_ended(completion.ids[: length + 1]) for length in range(len(completion.ids))]
    assert not any(ends[:-1])
    assert completion.is_truncated != ends[-1]
    assert ends[-1] or len(completion.ids) == limit
