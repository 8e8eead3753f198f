"""Samples follow the model's distribution, and depend on nothing but their prompt and their seed."""

import json

import numpy as np
import pytest
import torch

from tests.model.sweep import SAMPLED, assert_greedy_samples
from tests.model.test_current_families import ONE_OF_EACH_KIND, each_family
from tests.support import families, plain, tiny
from tests.support.ranks import Launch, command, train, words
from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.distributed.cpu_speed import PackedLinear
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.inference.decoding import Decoder
from zerotune.inference.decoding_check import choose_batching


def decode(model, sampling, stops, *prompts_and_seeds, **options):
    """The ids of one batch, in which each prompt has a completion for each of its seeds."""
    length = sampling.max_new_tokens
    requests = [TurnRequest(prompt, seed, length) for prompt, seeds in prompts_and_seeds for seed in seeds]
    return [completion.ids for completion in Decoder(model, sampling, StopRule(stops), **options)(requests)]


def assert_follows(counts, probabilities):
    assert not counts[probabilities == 0].any()
    expected = probabilities / probabilities.sum() * counts.sum()
    common = expected > 5
    statistic, cells = ((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert cells > 3 and statistic < cells + 4 * (2 * cells) ** 0.5  # Four standard deviations of chi-squared.


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1, 1, 23), (0.5, 0.7, 23), (1, 1, 4)])
def test_the_first_and_the_second_token_follow_the_models_distribution(temperature, top_p, top_k):
    model, prompt = tiny.model(vocabulary=23), [5, 6, 7]
    model.generation_config.update(do_sample=True, top_k=2, temperature=9.0, repetition_penalty=9.0)
    samples = np.array(decode(model, Sampling(1, 2, temperature, top_p, top_k), [23], (prompt, range(8000))))

    def after(ids):
        probabilities = (model(torch.tensor([ids])).logits[0, -1].detach().double() / temperature).softmax(-1).numpy()
        likelier = np.array([probabilities[probabilities > own].sum() for own in probabilities])
        is_kept = (likelier < top_p) & (probabilities >= np.sort(probabilities)[-top_k])
        return probabilities * is_kept / probabilities[is_kept].sum()

    joint = np.concatenate([first * after([*prompt, token]) for token, first in enumerate(after(prompt))])
    assert_follows(np.bincount(samples @ [23, 1], minlength=23 * 23), joint)


@each_family(quick=["llama", "gpt2", "mistral", "mamba2", *ONE_OF_EACH_KIND])
def test_a_batch_with_shared_prompts_and_early_ends_equals_each_sample_alone(tmp_path, family):
    families.save(tmp_path, family)
    model, stops, widths = families.load(tmp_path, family), list(range(100, 170)), []
    if family.startswith("llama4"):  # Its attention temperature counts padding as positions.
        assert choose_batching(model) == "fixed"
        return
    assert choose_batching(model) == "shared"
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape))
    requests = [(list(range(20, 20 + length)), [10 * length + index for index in range(3)]) for length in (3, 9)]
    together = decode(model, Sampling(3, 6), stops, *requests)
    assert sum(rows * tokens for rows, tokens in widths) == 2 * 9 + sum(len(ids) - 1 for ids in together)
    assert together == [
        decode(model, Sampling(1, 6), stops, (prompt, [seed]))[0] for prompt, seeds in requests for seed in seeds
    ]
    assert len(set(map(len, together))) > 1

    [greedy] = decode(model, Sampling(1, 5, temperature=0), [0], (requests[1][0], [0]))
    logits = model(input_ids=torch.tensor([[*requests[1][0], *greedy]]), use_cache=False).logits[0, 8:-1]
    assert logits.argmax(-1).tolist() == greedy


def test_a_completion_that_outgrows_its_buffers_is_still_the_models():
    model, prompt = tiny.model(), [5, 6, 7]
    [greedy] = decode(model, Sampling(1, 300, temperature=0), [0], (prompt, [0]))
    logits = model(input_ids=torch.tensor([[*prompt, *greedy]]), use_cache=False).logits[0, 2:-1]
    assert len(greedy) == 300 and logits.argmax(-1).tolist() == greedy


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "lfm2"])
def test_packed_weights_give_the_same_samples(family):
    batch = (tiny.model(family).eval(), Sampling(3, 50), [0], ([5, 6, 7], range(3)))
    with patches.linear_replaced(linear := PackedLinear()):
        packed = decode(*batch)
    assert linear.packed and packed == decode(*batch)


def with_little_room(line):
    from zerotune.options.resolved import SamplingRoom
    from zerotune.training import resolve

    resolve.sampling_room = lambda scenario: SamplingRoom(gathers=False, cached_tokens=45)
    command(line)


@pytest.mark.parametrize(("family", "options"), [("lfm2", {}), ("qwen3_moe", {"lora_r": 2, "load_in_4bit": True})])
@pytest.mark.slow
def test_sharded_weights_and_small_batches_give_the_same_rollouts(flags, tmp_path, family, options):
    model = tiny.save(tmp_path / "model", family)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 160))}))
    (tmp_path / "my.py").write_text("def reward(completion_ids):\n    return list(map(sum, completion_ids))")
    flags |= {"model_name": model, "reward_funcs": f"{tmp_path}/my.py:reward", "max_steps": 3, "beta": 0.1, **options}
    flags |= {"num_generations": 3, "max_completion_length": 5}
    train(2, **flags)
    result = Launch(with_little_room, words(**flags | {"output_dir": tmp_path / "tight"})).finish()
    assert result.statuses == [0, 0] and "each token gathers the weights again" in result.output, result.output
    plain.assert_same_weights(*(plain.weights(run / "final") for run in (tmp_path / "tight", flags["output_dir"])), 0)


@pytest.mark.parametrize(
    ("family", "batching"),
    [
        ("mllama", "shared"),
        ("recurrent_gemma", "fixed"),
        ("minimax", "fixed"),
        ("bart", "fixed"),
        ("roberta", "uncached"),
    ],
)
def test_a_model_that_a_shared_batch_gets_wrong_is_decoded_in_a_way_that_is_right(tmp_path, family, batching):
    model = families.load(families.save(tmp_path, family), family)
    assert choose_batching(model) == batching
    assert choose_batching(model, has_one_row=True) == ("uncached" if batching == "uncached" else "fixed")
    prompt, stops = [20, 21, 22], list(range(100, 170))
    samples = decode(model, Sampling(4, 6), stops, (prompt, range(4)), batching=batching)
    alone = [decode(model, Sampling(1, 6), stops, (prompt, [seed]), batching="uncached")[0] for seed in range(4)]
    assert samples == alone and len(set(map(len, samples))) > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("family", "batching"), [("llama", "shared"), ("qwen3_moe", "shared"), ("recurrent_gemma", "fixed")]
)
def test_rounding_is_told_apart_from_a_fault(tmp_path, family, batching, dtype):
    assert choose_batching(families.load(families.save(tmp_path, family), family).to(dtype)) == batching


@pytest.mark.parametrize("family", ["recurrent_gemma", pytest.param("roberta", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_ranks_in_lockstep_follow_the_fallback(flags, files, tmp_path, family):
    model = families.save(tmp_path / "model", family)
    flags |= {"model_name": model, "tokenizer_name": model / "tokenizer", "max_steps": 1}
    result = Launch(
        with_little_room, words(**flags, sample_prompts=files["single"], sample_max_new_tokens=SAMPLED)
    ).finish()
    assert result.statuses == [0, 0] and result.output.count("sampling is slower, because") == 1, result.output
    assert_greedy_samples(flags["output_dir"], families.load(model, family), model / "tokenizer")


def test_llama_4_is_not_padded_past_the_position_from_which_it_scales_its_queries(flags, tmp_path):
    model = families.save(tmp_path / "model", "llama4_text", floor_scale=24, attn_scale=5.0)
    assert choose_batching(families.load(model, "llama4_text")) == "shared"
    rows = [{"prompt": "the cat sees a dog " * count, "completion": "a"} for count in (1, 2, 12)]
    flags |= {"model_name": model, "tokenizer_name": model / "tokenizer", "max_steps": 1}
    train(1, **flags, sample_prompts=tiny.write_jsonl(tmp_path / "prompts.jsonl", rows), sample_max_new_tokens=SAMPLED)
    assert_greedy_samples(flags["output_dir"], families.load(model, "llama4_text"), model / "tokenizer")
