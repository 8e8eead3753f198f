"""Prefix sharing changes what is computed, and never the result."""

import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from bench.hollow import Hollow
from tests.objectives import formulas
from tests.support import plain, tiny, trees
from tests.support.ranks import column, metrics, train, zerotune
from zerotune.data.corpus import load_corpus
from zerotune.data.example import Example
from zerotune.data.tokenizer import load_tokenizer
from zerotune.model.path import ForwardPath
from zerotune.model.transforms import checkpointing
from zerotune.model.wrapper import ModelWithHead
from zerotune.objectives.kto import KTO
from zerotune.packing.batch import collate
from zerotune.settings import Settings

KINDS = {"sft": "single", "dpo": "pair", "kto": "labelled"}


@pytest.fixture
def flags(flags):
    return flags | {"batch_size": 9, "max_steps": 3}


def kto_loss(folder, file, rows):
    options = Settings.of({"model_name": str(folder), "dataset_name": str(file), "eval_fraction": 0})
    corpus, kto = load_corpus(options.data_spec, load_tokenizer(options.model_spec)), KTO(KTO.Options())
    kto.start(corpus, options.general.seed, options.data.max_length)

    def answer(example):
        return example.sequences[0].input_ids[example.prompt_length :].tolist()

    examples = corpus.examples(corpus.train)
    partners = [list(map(answer, examples)).index(answer(kto.mismatched(example))) for example in examples]
    return formulas.kto(folder, lambda row: rows[partners[rows.index(row)]])


def with_router_loss(folder):
    def loss(model, rows):
        outputs = (model(torch.tensor([ids]), output_router_logits=True) for ids in sequences_of(folder, rows))
        balance = torch.stack([load_balancing_loss_func(output.router_logits, 4, 2) for output in outputs])
        return plain.sft(folder)(model, rows) + 0.5 * balance.mean()

    return loss


def sequences_of(folder, rows):
    encode, sides = plain.encoder(folder), ("completion", "chosen", "rejected")
    return [encode(row["prompt"], row[side])[0] for row in rows for side in sides if side in row]


@pytest.mark.parametrize("objective", KINDS)
@pytest.mark.parametrize(
    ("ranks", "budget"),
    [(2, 110), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 110), (1, 5000), (2, 1), (2, 5000)])],
)
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_random_trees_equal_plain_pytorch(flags, llama, tmp_path_factory, objective, ranks, budget, seed):
    rows, folder = trees.rows(KINDS[objective], 14, f"{seed} {ranks} {budget}"), tmp_path_factory.mktemp("trees")
    file, output = tiny.write_jsonl(folder / "rows.jsonl", rows), folder / "run"
    train(ranks, **flags | {"dataset_name": file, "output_dir": output, "micro_batch_tokens": budget})
    model = plain.load(llama)
    loss = kto_loss(llama, file, rows) if objective == "kto" else getattr(plain, objective)(llama)
    plain.assert_same_steps(output, plain.train(model, loss, rows, flags))
    plain.assert_same_weights(plain.load(output / "final").state_dict(), model.state_dict())

    sequences, computed = sequences_of(llama, rows[:9]), column(output, "computed_tokens")[0]
    if (ranks, budget) == (1, 5000):
        assert computed == len(trees.prefixes(sequences))
    assert budget == 1 or computed < sum(map(len, sequences))


@pytest.mark.parametrize("objective", ["reward", "ppo", "csft"])
@pytest.mark.slow
def test_turning_it_off_changes_only_the_computed_tokens(flags, llama, tmp_path, objective):
    rows = trees.rows("pair", 9, seed=0)
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags |= {"objective": objective, "dataset_name": file, "eval_dataset": file, "max_steps": 2}
    assert "Prefix sharing: " in train(**flags)
    assert "Prefix sharing" not in train(**flags | {"prefix_sharing": "false", "output_dir": tmp_path / "off"})
    for name in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert column(flags["output_dir"], name) == pytest.approx(column(tmp_path / "off", name), rel=1e-4, abs=1e-6)
    shared, whole = (column(folder, "computed_tokens")[0] for folder in (flags["output_dir"], tmp_path / "off"))
    assert shared < 0.7 * whole
    assert objective != "reward" or whole == sum(map(len, sequences_of(llama, rows)))


def test_an_moes_router_loss_counts_a_shared_token_in_every_example(flags, tmp_path):
    folder, rows = tiny.save(tmp_path / "model", "mixtral", router_aux_loss_coef=0.5), trees.rows("single", 9, seed=0)
    train(**flags | {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)})
    expected = plain.train(plain.load(folder), with_router_loss(folder), rows, flags)
    plain.assert_same_steps(flags["output_dir"], expected)


@pytest.mark.slow
def test_a_prefix_longer_than_the_usual_budget_is_shared_and_every_tool_says_how_much(flags, tmp_path):
    folder = tiny.save(tmp_path / "model", words=tiny.tokenizer(template=None), max_position_embeddings=4096)
    rows = [row | {"prompt": "the cat " * 1100 + row["prompt"]} for row in tiny.rows("single", 6)]
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 6}
    flags |= {"max_length": 4096, "max_steps": 1}
    sequences = sequences_of(folder, rows)
    distinct = len(trees.prefixes(sequences))
    fraction = 1 - distinct / sum(map(len, sequences))
    assert min(map(len, sequences)) > 2048

    said = f"saves {fraction:.0%} of the tokens"
    assert said in zerotune("preview", **flags) and said in train(1, **flags, bench_start=0, bench_steps=1)
    assert metrics(flags["output_dir"])[0]["computed_tokens"] == distinct
    bench = json.loads((flags["output_dir"] / "bench.json").read_text())
    plan = json.loads(zerotune("plan", json=True, **flags).splitlines()[-1])
    assert (bench["shared_fraction"], plan["shared_fraction"]) == pytest.approx([fraction] * 2)
    assert bench["padding_fraction"] == 0
    assert not plan["notes"] and "Prefix sharing" not in zerotune("preview", layout="padded", **flags)
    assert f"--micro_batch_tokens 32768 would save {fraction:.0%}" in zerotune("plan", micro_batch_tokens=2048, **flags)
    assert "has few examples" in zerotune("plan", "--ranks", 4, prefix_across_ranks="false", **flags)
    assert "has few examples" not in zerotune("plan", "--ranks", 4, **flags)


@pytest.mark.slow
def test_mfu_credits_a_repeated_row_once(flags, tmp_path):
    def flops(copies, **changes):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows("single", 1) * copies)
        train(1, **flags | changes | {"dataset_name": file, "batch_size": copies}, bench_start=0, bench_steps=1)
        bench = json.loads((flags["output_dir"] / "bench.json").read_text())
        return bench["tflops_per_device"] * bench["seconds_per_step"]["mean"]

    one = flops(1)
    assert (flops(4) / one, flops(4, prefix_sharing="false") / one) == pytest.approx((1, 4))


@pytest.mark.parametrize("backend", ["sdpa", "torch-flash"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_64_branches_need_the_memory_of_as_many_unshared_tokens(family, backend):
    """Counts the bytes of the activations, with gradient checkpointing, where attention is the largest part of them."""
    random = np.random.RandomState(0)

    def peak(examples):
        sizes = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 64, "num_attention_heads": 8}
        model = tiny.model(
            family, num_key_value_heads=8, **sizes, **{"sliding_window": 1024} if family == "mistral" else {}
        )
        checkpointing.checkpoint_first(model, 2)
        wrapped, batch = (
            ModelWithHead(model, ForwardPath("sdpa", (backend,), True), ("total_logp",)),
            collate(examples, "tree"),
        )
        assert batch.input_ids.numel() == 2000 + 64 * 20
        with (memory := Hollow()):
            wrapped(batch=batch)["total_logp"].backward()
        return memory.peak

    def tokens(first, count):
        return np.concatenate([[first], random.randint(300, size=count - 1)])

    prefix = tokens(0, 2000)
    shared = [Example.of(prefix, tokens(branch, 20)) for branch in range(64)]
    assert peak(shared) <= 1.2 * peak([Example.of(tokens(row, 500), tokens(0, 320)) for row in range(4)])
