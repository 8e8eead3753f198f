"""A checkpoint's rows reach their places in a larger adapter, however either is divided among ranks."""

import itertools
import random

import torch

from zerotune.checkpoint import shards
from zerotune.checkpoint.token_rows import GrowingReader
from zerotune.distributed.parameters import Fragment

NAME = "embed_tokens.token_adapter.trainable_tokens_delta.default"


def ranges(rng, length):
    cuts = sorted(rng.choices(range(length + 1), k=rng.randrange(4)))
    return itertools.pairwise([0, *cuts, length])


def test_each_token_keeps_its_row_and_a_new_row_is_left_alone(tmp_path):
    rng = random.Random(0)
    for case in range(50):
        folder = tmp_path / str(case)
        folder.mkdir()
        width = rng.randint(1, 5)
        table = torch.arange(20.0 * width).view(20, width)
        rows = sorted(rng.sample(range(20), rng.randint(1, 8)))
        stored_rows = sorted(rng.sample(rows, rng.randrange(len(rows))))
        stored = table[stored_rows].flatten()
        for rank, (start, end) in enumerate(ranges(rng, len(stored))):
            if start < end:
                buffer = shards.Buffer([Fragment(NAME, start, end - start, 0)], {"weight": stored[start:end]})
                (folder / f"rank_{rank}.safetensors").write_bytes(torch.cat([*shards.serialize([buffer])]).numpy())
        tensors = {NAME: {"shape": [len(stored_rows), width]}} if stored_rows else {}

        restored = torch.full((len(rows) * width,), -1.0)
        with GrowingReader(folder, tensors, stored_rows, rows) as growing:
            for start, end in ranges(rng, len(restored)):
                growing.read_into(restored[start:end], NAME, "weight", start)
        for token, row in zip(rows, restored.view(-1, width).tolist(), strict=True):
            assert row == (table[token].tolist() if token in stored_rows else [-1] * width)
