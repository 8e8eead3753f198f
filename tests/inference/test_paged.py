"""Continuous batching on a paged cache gives what the model gives each request alone, and computes no token twice."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model

from tests.support import tiny
from zerotune.attention import interface
from zerotune.data.needs import Sampling
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.inference.continuous import ContinuousBatch
from zerotune.inference.decoding import Decoder
from zerotune.inference.folding import folded
from zerotune.inference.paged_model import PagedModel
from zerotune.inference.pages import RESERVED_PAGES, PageTree

SAMPLING = Sampling(1, 30, temperature=0.8)
STOPS = StopRule(range(100, 115))
SYSTEM = list(range(20, 57))
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def engine_for(model, kernel="pool", cached_tokens=4096, budget=64, steps_per_read=1, stops=STOPS):
    engine = ContinuousBatch(PagedModel(model, ["sdpa"], kernel, SAMPLING), stops, cached_tokens, budget)
    engine.steps_per_read = steps_per_read
    return engine


@torch.no_grad()
def sample(engine, requests):
    """One request joins before each step."""
    engine.model.model.set_attn_implementation(interface.NAME)
    waiting, done = list(enumerate(requests)), {}
    while waiting or engine.has_work:
        for _ in range(min(2, len(waiting))):
            engine.submit(*waiting.pop(0))
        done.update(engine.advance())
    engine.model.model.set_attn_implementation("eager")
    return [done[key] for key in range(len(requests))]


@torch.no_grad()
def assert_as_alone(model, requests, completions):
    for request, ours in zip(requests, completions, strict=True):
        [alone] = Decoder(model, SAMPLING, STOPS)([request])
        assert (ours.ids, ours.is_truncated) == (alone.ids, alone.is_truncated)
        logits = model(torch.tensor([[*request.prompt, *ours.ids]])).logits[0, len(request.prompt) - 1 : -1]
        distribution = torch.distributions.Categorical(logits=logits / SAMPLING.temperature)
        assert ours.logps == pytest.approx(distribution.log_prob(torch.tensor(ours.ids)).tolist(), abs=1e-4)
        assert ours.entropy == pytest.approx(distribution.entropy().sum().item(), rel=1e-4)


def first_turns():
    prompts = [[7], [*SYSTEM, 60, 61, 62], [*SYSTEM, 60, 70], SYSTEM[:33]]
    return [TurnRequest(prompt, 10 * at + index, 20) for at, prompt in enumerate(prompts) for index in range(2)]


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        *((family, "pool") for family in ("llama", "gpt2", "gemma2", "gpt_oss", "qwen3_moe")),
        *((family, "gather") for family in ("llama", "gemma2", "gpt_oss")),
        *(pytest.param(family, "flex", marks=pytest.mark.slow) for family in ("llama", "gemma2", "gpt_oss")),
    ],
)
def test_each_kernel_gives_the_models_own_samples_and_log_probs(family, kernel):
    model, requests = tiny.model(family), first_turns()
    completions = sample(engine_for(model, kernel, steps_per_read=3), requests)
    assert_as_alone(model, requests, completions)
    assert len({len(completion.ids) for completion in completions}) > 2


def test_a_shared_prefix_and_an_episodes_history_are_computed_once():
    model, requests = tiny.model(), first_turns()
    engine = engine_for(model)
    completions = sample(engine, requests)
    assert engine.prefilled_tokens == len(SYSTEM) + 2
    later = []
    for request, completion in zip(requests, completions, strict=True):
        later.append(TurnRequest([*request.prompt, *completion.ids, 8, 9], request.seed + 100, 10))
    assert_as_alone(model, later, sample(engine, later))
    # Each has computed its last sampled token and the first of the two new ones. The other goes into a decoding step.
    assert engine.prefilled_tokens == len(SYSTEM) + 2 + 2 * len(later)


@pytest.mark.parametrize("cached_tokens", [1, 112])
def test_a_cache_that_is_too_small_only_makes_sequences_wait(cached_tokens):
    model, requests = tiny.model(), first_turns()
    engine = engine_for(model, cached_tokens=cached_tokens, budget=10, steps_per_read=4)
    assert_as_alone(model, requests, sample(engine, requests))
    assert engine.tree.size <= RESERVED_PAGES + 7


def test_a_stop_string_ends_a_turn_with_the_token_that_completes_it():
    model, tokenizer, request = tiny.model(), tiny.tokenizer(), TurnRequest([5, 6], 3, 30)
    [endless] = sample(engine_for(model, stops=StopRule([])), [request])
    end = next(end for end in range(9, 30) if tokenizer.decode(endless.ids[end - 2 : end]).isascii())
    stops = StopRule([], [tokenizer.decode(endless.ids[end - 2 : end])], tokenizer)
    [stopped] = sample(engine_for(model, steps_per_read=16, stops=stops), [request])
    assert stopped.ids == endless.ids[:end] and endless.is_truncated and not stopped.is_truncated


def test_a_folded_adapter_gives_the_same_samples_and_leaves_the_weights_alone():
    config = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model, requests = inject_adapter_in_model(config, tiny.model("qwen2")).eval(), first_turns()[:3]
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    calls = []
    model.model.layers[0].mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad(), folded(model):
        completions = sample(engine_for(model), requests)
    assert not calls and all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert_as_alone(model, requests, completions)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=14), st.integers(0, 3)), max_size=25))
def test_a_sequence_always_finds_its_own_tokens_in_its_slots(events):
    """The simulated cache holds each token's whole prefix, as its key would depend on it."""
    tree, cache, running = PageTree(3), {}, []
    tree.grow(RESERVED_PAGES + 9)
    for tokens, ending in events:
        chain = tree.open(tokens)
        if tree.reserve(chain, len(tokens) + 1):
            start = chain.length
            slots = tree.slots(chain.pages, 0, len(tokens)).tolist()
            for offset in range(chain.borrowed):
                cache[slots[start + offset]] = cache[3 * chain.donor.number + offset]
            for position in range(start + chain.borrowed, len(tokens)):
                cache[slots[position]] = tokens[: position + 1]
            tree.record(chain, tokens[start:])
            tree.return_donor(chain)
            running.append((tokens, chain))
        else:
            tree.close(chain)
        for own, its_chain in running:
            found = [cache[slot] for slot in tree.slots(its_chain.pages, 0, len(own)).tolist()]
            assert found == [own[: position + 1] for position in range(len(own))]
        if ending < len(running):
            tree.close(running.pop(ending)[1])
    for _, chain in running:
        tree.close(chain)
    assert tree.available == 9 and tree.reserve(tree.open([5]), 27)
