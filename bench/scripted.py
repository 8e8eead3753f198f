"""Models that follow a script, so that tests and benchmarks have tool calls without any training.

Such a model is an ordinary transformer whose next token is decided by its last one. Its layers still compute, and move
the probabilities a little. Each piece of the script is one token.
"""

from collections.abc import Mapping, Sequence

import torch
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

Script = Mapping[str, Sequence[str]]
"""For each piece, the pieces that may follow it, with equal probability."""
_MARGIN = 24.0
"""By how much the logit of a scripted token exceeds the others'."""
_EMBEDDING_NORM = 20.0


def pieces_of(script: Script) -> list[str]:
    return list(dict.fromkeys([*script, *(piece for following in script.values() for piece in following)]))


def add_pieces(tokenizer: PreTrainedTokenizerBase, script: Script) -> None:
    """Make a token of each piece that is not one yet."""
    several = [piece for piece in pieces_of(script) if len(tokenizer.encode(piece, add_special_tokens=False)) > 1]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in several])


@torch.no_grad()
def follow(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, script: Script, margin: float = _MARGIN) -> None:
    """Rewrite the embeddings and the LM head of a Llama-like model with random, untied weights."""
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    width = embeddings.shape[1]
    assert len(script) <= width and head is not embeddings

    def token(piece: str) -> int:
        [only] = tokenizer.encode(piece, add_special_tokens=False)
        return int(only)

    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # The layers must add little to an embedding.
            weight.mul_(0.05)
    head.mul_(0.05)
    # Each piece has a dimension of its own, which the last norm scales to the square root of the width.
    for dimension, (piece, following) in enumerate(script.items()):
        embeddings[token(piece)] = 0
        embeddings[token(piece), dimension] = _EMBEDDING_NORM
        head[list(map(token, following)), dimension] += margin / width**0.5
