"""Sampling from llama.cpp's real server. `make test-llama-cpp` runs this."""

import asyncio
import csv

import pytest

from tests.inference.server import client, runs
from tests.inference.server.client import PROMPT, WORDS, connected
from tests.support import llama_cpp, plain, tiny
from tests.support.ranks import zerotune
from zerotune.episodes.turn import StopRule, TurnRequest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not llama_cpp.PROGRAM, reason="LLAMA_SERVER is not set")]


@pytest.fixture(scope="module")
def url(llama, tmp_path_factory):
    file = llama_cpp.write_gguf(llama, tmp_path_factory.mktemp("gguf") / "model.gguf")
    with llama_cpp.serving(file) as address:
        yield address


def sample(url, folder, seeds, limit, **options):
    async def run():
        async with connected(url, folder, **options) as turns:
            return await asyncio.gather(*(turns.complete(TurnRequest(PROMPT, seed, limit)) for seed in seeds))

    return asyncio.run(run())


def test_turns_have_the_models_logps_and_end_by_the_stop_rule(url, llama, tmp_path):
    stops = StopRule(range(100, 105), [" red"], WORDS)
    completions = sample(url, tmp_path, [2**64 - 1, 2**64 - 1, *range(1, 61)], 24, stops=stops, temperature=0.7)
    assert completions[0].ids == completions[1].ids != completions[2].ids
    model = plain.load(llama)
    pairs = []
    for completion in completions:
        client.assert_ends_by_the_rule(completion, stops, 24)
        pairs += zip(completion.logps, client.logps(model, completion.ids, 0.7), strict=True)
    # The server has no log-prob for a token that ends inside a character, and a random model samples many.
    differences = [abs(served - own) for served, own in pairs if served]
    assert len(differences) > len(pairs) / 2
    assert sum(difference < 0.02 for difference in differences) > 0.99 * len(differences)
    assert any(completion.is_truncated for completion in completions)
    assert any(completion.ids[-1] in stops.ids for completion in completions)
    assert any(WORDS.decode(completion.ids).endswith(" red") for completion in completions)


def test_only_the_runs_own_top_k_applies(url, llama, tmp_path):
    def ranks(**sampling):
        return {order.index(completion.ids[0]) for completion in sample(url, tmp_path, range(60), 1, **sampling)}

    order = client.all_logps(plain.load(llama), [0])[0].argsort(descending=True).tolist()
    assert ranks(top_k=3) == {0, 1, 2}
    assert max(ranks()) > 100  # The server's own default is a top-k of 40.


def test_evaluate_samples_from_it_and_refuses_another_model(url, llama, tmp_path):
    table = tmp_path / "table.csv"
    flags = runs.data_and_reward(tmp_path) | {"output": table, "sampler_url": url, "temperature": 0.8, "top_p": 0.9}
    output = zerotune("evaluate", llama, ranks=2, **flags)
    assert "Sampling from llama.cpp" in output and "entropy is that of the truncated distribution" in output
    with table.open() as file:
        [row] = csv.DictReader(file)
    assert 0 < float(row["eval_reward"]) < runs.LENGTH
    assert "does not have the policy" in zerotune("evaluate", tiny.save(tmp_path / "other", seed=1), status=2, **flags)


def test_training_is_refused(url, flags, tmp_path):
    output = zerotune("train", status=2, **flags | runs.data_and_reward(tmp_path), sampler_url=url)
    assert "cannot load a new policy" in output
