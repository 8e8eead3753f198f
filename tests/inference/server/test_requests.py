"""One rank's requests to the stand-ins for vLLM and SGLang."""

import asyncio
import threading

import pytest

from tests.inference.server import client
from tests.inference.server.client import PROMPT, WORDS, assert_sampled_from, connected
from tests.support import plain, tiny
from tests.support.servers import Refusal, Sglang, Vllm
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.server.connection import API_KEY_VARIABLE

both = pytest.mark.parametrize("kind", [Vllm, Sglang])


def sample(url, folder, seeds=(0,), limit=8, **options):
    async def run():
        async with connected(url, folder, **options) as turns:
            return await asyncio.gather(*(turns.complete(TurnRequest(PROMPT, seed, limit)) for seed in seeds))

    return asyncio.run(run())


async def publish(policy, number, model):
    version = policy.series.version(number)
    model.save_pretrained(version.folder)
    async with policy.changing:
        await policy.load(version)
        await policy.switch_to(version)


@both
def test_turns_have_the_models_logps_and_end_by_the_stop_rule(kind, llama, tmp_path):
    # vLLM takes only four stop strings.
    stops = StopRule(range(100, 115), ["<|im_end|>", "zz", "qq", "jj", "e", "o"], WORDS)
    seeds = [2**64 - 1, 2**64 - 1, *range(10)]
    with kind(llama) as server:
        completions = sample(server.url + "/v1/", tmp_path, seeds, stops=stops, temperature=0.7)
    assert completions[0] == completions[1] != completions[2]
    assert {completion.is_truncated for completion in completions} == {True, False}
    assert {(job.top_p, max(job.top_k, 0)) for job in server.jobs} == {(1, 0)}
    model = plain.load(llama)
    for completion in completions:
        assert_sampled_from(model, completion, 0.7)
        client.assert_ends_by_the_rule(completion, stops, 8)
        assert completion.entropy == -sum(completion.logps)


@both
def test_a_turn_goes_on_after_a_stop_token_that_only_the_server_has(kind, llama, tmp_path):
    with kind(llama) as server:
        [whole] = sample(server.url, tmp_path)
        server.before_token = lambda job: job.stop_ids.add(whole.ids[2])
        [continued] = sample(server.url, tmp_path)
    assert continued.ids[:3] == whole.ids[:3] and len(continued.ids) == 8
    assert server.jobs[2].prompt == PROMPT + whole.ids[:3] and server.jobs[2].seed != 0
    assert_sampled_from(plain.load(llama), continued)


@pytest.mark.parametrize(
    ("kind", "tamper", "message"),
    [
        (Vllm, lambda choice: choice.update(logprobs=None), "logprobs: Input should be an object"),
        (Vllm, lambda choice: choice.update(token_ids=None), "token_ids: Input should be a valid array"),
        (Vllm, lambda choice: choice["token_ids"].pop(), "8 log-probs for 7 tokens"),
        (Vllm, lambda choice: choice["token_ids"].append(5), "9 tokens, where 1 to 8"),
        (Vllm, lambda choice: choice.update(token_ids=[341] * 8), "token id 341, but the model has only 341"),
        (Vllm, lambda choice: choice["logprobs"].update(token_logprobs=[3.5] * 8), "3.5 as the log-prob"),
        (Vllm, lambda choice: choice["logprobs"].update(token_logprobs=[-9999.0] * 8), "-9999.0 as the log-prob"),
        (Sglang, lambda answer: answer["meta_info"].pop("output_token_logprobs"), "0 log-probs for 8 tokens"),
        (Sglang, lambda answer: answer.update(output_ids=[]), "0 tokens"),
        (Sglang, lambda answer: answer["meta_info"].update(prompt_tokens=2), "--allow-auto-truncate"),
        (Sglang, lambda answer: answer["meta_info"]["finish_reason"].update(matched="NaN happened"), "computed NaN"),
    ],
)
def test_a_faulty_response_is_refused(kind, tamper, message, llama, tmp_path):
    with kind(llama, tamper=tamper) as server, pytest.raises(UserError, match=message):
        sample(server.url, tmp_path)


@both
def test_an_aborted_or_rejected_request_is_sent_again(kind, llama, tmp_path):
    def fail_at_first(path, body):
        if path == server.sampling_path and statuses:
            raise Refusal(statuses.pop(), "not now")

    def abort_the_first(job):
        if not server.jobs and len(job.ids) == 3:
            job.finish = "abort"

    statuses = [500, 503]
    with kind(llama, before_request=fail_at_first, before_token=abort_the_first) as server:
        assert sample(server.url, tmp_path) == sample(server.url, tmp_path)
    assert [job.finish for job in server.jobs] == ["abort", "length", "length"]


@both
def test_running_requests_continue_with_new_weights_and_no_old_cache(kind, llama, tmp_path):
    old = tiny.model(seed=1)
    new = tiny.model(seed=2)
    is_halfway = threading.Event()
    is_updated = threading.Event()

    def wait_halfway(job):
        if len(job.ids) == 4:
            is_halfway.set()
            is_updated.wait(10)

    async def run():
        async with connected(server.url, tmp_path) as turns:
            await publish(turns.policy, 1, old)
            running = asyncio.create_task(turns.complete(TurnRequest(PROMPT, 0, 8)))
            await asyncio.to_thread(is_halfway.wait, 10)
            await publish(turns.policy, 2, new)
            is_updated.set()
            return await running, await turns.complete(TurnRequest(PROMPT, 0, 8))

    with kind(llama, before_token=wait_halfway) as server:
        across, after = asyncio.run(run())
    assert [job.finish for job in server.jobs] == ["length", "length"]
    expected = client.logps(old, across.ids)[:4] + client.logps(new, across.ids)[4:]
    assert across.logps == pytest.approx(expected, abs=1e-4)
    assert_sampled_from(new, after)


@both
def test_a_restarted_server_gets_the_weights_again_once(kind, llama, tmp_path):
    model = tiny.model(seed=1)

    async def run():
        async with connected(server.url, tmp_path) as turns:
            await publish(turns.policy, 1, model)
            server.restart()  # No request fails, so only the label can show it.
            return await asyncio.gather(*(turns.complete(TurnRequest(PROMPT, seed, 4)) for seed in range(6)))

    with kind(llama) as server:
        for completion in asyncio.run(run()):
            assert_sampled_from(model, completion)
    assert server.count("/collective_rpc") + server.count("/update_weights_from_disk") == 2


@pytest.mark.slow
def test_a_slow_server_is_waited_for_and_a_frozen_one_is_not(llama, tmp_path):
    def be_slow(job):
        thaw.wait(0.15)

    def freeze(job):
        server.before_request = lambda path, body: thaw.wait(10)
        thaw.wait(10)

    thaw = threading.Event()
    with Vllm(llama, before_token=be_slow) as server:
        assert len(sample(server.url, tmp_path, timeout=1)[0].ids) == 8
        server.before_token = freeze
        with pytest.raises(UserError, match="not been available for 1 seconds .*stopped answering.*--sampler_timeout"):
            sample(server.url, tmp_path, timeout=1)
        server.go_away()
        thaw.set()


def test_credentials_are_sent_and_never_shown(llama, tmp_path, monkeypatch):
    with Vllm(llama, authorization="Bearer right-key") as server:
        monkeypatch.setenv(API_KEY_VARIABLE, "right-key\n")
        sample(server.url, tmp_path)
        monkeypatch.setenv(API_KEY_VARIABLE, "wrong-key")
        with pytest.raises(UserError, match=API_KEY_VARIABLE) as refusal:
            sample(server.url, tmp_path)
        assert "wrong-key" not in refusal.value.args[0]

        monkeypatch.delenv(API_KEY_VARIABLE)
        server.authorization = "Basic bWU6aHVudGVyMg=="
        sample(server.url.replace("://", "://me:hunter2@"), tmp_path)
        with pytest.raises(UserError, match="refuses access") as refusal:
            sample(server.url.replace("://", "://me:hunter3@"), tmp_path)
        assert "hunter3" not in refusal.value.args[0] and "bWU6" not in refusal.value.args[0]


def test_a_proxy_does_not_catch_loopback(llama, tmp_path, monkeypatch):
    with Vllm(llama) as server, Vllm(llama) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        sample(server.url, tmp_path)
    assert server.jobs and not proxy.log


def test_another_kind_of_server_is_refused(llama, tmp_path):
    with Vllm(llama, owner="library") as server, pytest.raises(UserError, match="calls itself 'library'"):
        sample(server.url, tmp_path)


@pytest.mark.slow
def test_hundreds_of_requests_run_at_once(llama, tmp_path):
    all_have_arrived = threading.Barrier(400)
    with Sglang(llama, before_token=lambda job: all_have_arrived.wait(30)) as server:
        assert len(sample(server.url, tmp_path, range(400), limit=1, timeout=60)) == 400
    assert len(server.jobs) == 400
