"""Images in prefix trees: only the same pixels are shared, and their tokens may see each other in both directions."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotune.attention.backends import BACKENDS
from zerotune.attention.base import QKV, AttentionVariant
from zerotune.attention.tree import tree_attention
from zerotune.data.example import Example
from zerotune.data.images.record import StoredImage, locate
from zerotune.model.vision import feature_cache
from zerotune.model.vision.feature_cache import FeatureCache
from zerotune.model.vision.prefetch import ImagePrefetcher
from zerotune.packing.batch import collate
from zerotune.packing.shard import RowShard

PLACEHOLDER, SEPARATOR = 9, 8
TOKENS = {"a": [9, 9, 9], "b": [9, 9, 9], "c": [9, 9, 8, 9, 9], "d": [9]}
"""The first two images differ only in their pixels."""


def stored(name):
    return StoredImage(name * 32, "", name, "", "", 1, 1, TOKENS.get(name, []).count(PLACEHOLDER))


def example(items):
    """An item is a token or an image's name. As in real templates, a token closes each image."""
    ids = [token for item in items for token in ([*TOKENS[item], 7] if item in TOKENS else [item])]
    spans = locate(ids, PLACEHOLDER, [stored(item) for item in items if item in TOKENS])
    return Example.of(np.array(ids), np.array([3, 4]), images=spans)


steps = st.lists(st.lists(st.sampled_from([1, 2, *TOKENS]), min_size=1, max_size=4), min_size=1, max_size=5)


def slots_of(batch, examples):
    return batch.groups.slots.split([len(example.sequences[0]) for example in examples])


def placeholders_of(batch):
    """The image and the index within it of each placeholder that the batch computes."""
    features = [(image.name, index) for image in batch.images.distinct for index in range(image.placeholders)]
    return [features[index] for index in batch.images.features]


@given(steps, st.sampled_from(["tree", "flat", "padded"]))
def test_each_placeholder_gets_its_own_images_feature(step, layout):
    examples = list(map(example, step))
    batch = collate(examples, layout)
    if not batch.images:
        assert not any(example.images for example in examples)
        return
    in_row = torch.nonzero(batch.input_ids.flatten() == PLACEHOLDER)[:, 0].tolist()
    feature_at = dict(zip(in_row, placeholders_of(batch), strict=True))
    for items, slots in zip(step, slots_of(batch, examples), strict=True):
        expected = [(item, index) for item in items if item in TOKENS for index in range(stored(item).placeholders)]
        assert [feature_at[slot] for slot in slots.tolist() if slot in feature_at] == expected


@given(steps, st.integers(1, 3))
def test_the_pieces_of_a_divided_row_have_its_features(step, ranks):
    examples = [*map(example, step), example(["c"])]
    whole = collate(examples, "tree")
    shards = [RowShard.of_whole_row(whole.input_ids.numel(), ranks, rank) for rank in range(ranks)]
    pieces = [placeholders_of(collate(examples, "tree", shard=shard)) for shard in shards]
    assert sum(pieces, []) == placeholders_of(whole)


def test_only_the_same_pixels_are_shared():
    first, other, same = example([1, "a", 2]), example([1, "b", 2]), example([1, "a", 1])
    assert first.sequences[0].input_ids.tolist() == other.sequences[0].input_ids.tolist()
    assert first.digest != other.digest
    assert collate([first, other], "tree").input_ids.numel() == 2 * first.tokens - 1
    assert collate([first, same], "tree").input_ids.numel() == first.tokens + 3


@given(steps, st.sampled_from([None, 1, 2, 5]), st.sampled_from(["sdpa", "eager"]))
def test_two_way_attention_equals_its_definition(step, window, backend):
    examples = list(map(example, step))
    batch = collate(examples, "tree")
    torch.manual_seed(0)
    operands = QKV(*(torch.randn(batch.input_ids.numel(), 2, 8, requires_grad=True) for _ in range(3)))
    variant = AttentionVariant(0.3, window=window)
    ours = tree_attention(BACKENDS[backend], operands, batch.schedule, variant, is_two_way=True)[batch.groups.slots]

    theirs = []
    for slots in slots_of(batch, examples):
        is_image = batch.input_ids[0, slots] == PLACEHOLDER
        run = (~is_image).cumsum(0)
        age = torch.arange(len(slots))[:, None] - torch.arange(len(slots))
        in_one_run = is_image[:, None] & is_image & (run[:, None] == run)
        is_visible = ((age >= 0) | in_one_run) & (age < (window or len(slots)))
        query, key, value = (operand[slots].transpose(0, 1) for operand in operands)
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_visible, scale=0.3)
        theirs.append(output.transpose(0, 1))
    upstream = torch.randn_like(ours)
    results = [[output, *torch.autograd.grad(output, operands, upstream)] for output in (ours, torch.cat(theirs))]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_images_are_prepared_in_the_background_a_bounded_number_ahead():
    threads = {}

    def prepare(image):
        threads[image.name] = threading.current_thread()
        return image.name

    images = [stored(f"{index:032}") for index in range(100)]
    prefetcher = ImagePrefetcher(prepare, threads=1)
    prefetcher.expect(images)
    assert [prefetcher.take(image) for image in images[:40]] == [image.name for image in images[:40]]
    assert prefetcher.take(stored("unexpected")) == "unexpected"
    prefetcher.close()
    assert threads.pop("unexpected") is threading.current_thread()
    assert threading.current_thread() not in threads.values()
    assert 40 <= len(threads) <= 56


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_feature_cache_stays_within_its_room_and_needs_no_disk(tmp_path, monkeypatch, is_writable):
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path if is_writable else tmp_path / "file" / "below"))
    monkeypatch.setattr(feature_cache, "_MOST_BYTES", 3500)
    (tmp_path / "file").touch()
    (tmp_path / "features" / "of a killed run").mkdir(parents=True)
    cache = FeatureCache("run", local_ranks=1)
    for index in range(8):
        features = torch.full((1, 250), float(index))
        assert cache.computed_once(str(index), features.clone).equal(features)
    assert cache.computed_once("7", lambda: torch.zeros(1)).any() == is_writable
    cache._writer.shutdown()
    assert sorted(path.name for path in (tmp_path / "features").rglob("?")) == ["5", "6", "7"] * is_writable
    cache.close()
    assert bool(list((tmp_path / "features").iterdir())) != is_writable
