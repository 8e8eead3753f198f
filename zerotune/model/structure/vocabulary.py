"""The tables that have a row for each token: how many rows they need, and resizing them."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from zerotune.data.corpus import Corpus
from zerotune.data.tokenizer import padding_id
from zerotune.distributed.parameters import gathered, shape_of
from zerotune.options.resolved import ModelSpec


def rows_needed(run: ModelSpec, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> int:
    """The fewest rows with which a model of this config can read the tokens of the run that trains `run`.

    A model's own tokenizer may have more tokens than it has rows, such as one for an image. It grows to the tokenizer's
    length only if the user has added a token or the data needs one.
    """
    rows = getattr(config.get_text_config(), "vocab_size", 0)
    is_longer = len(tokenizer) > rows
    if not is_longer and not run.stored_lora:  # A stored adapter may have fewer rows than its base.
        return 0
    named = tokenizer.convert_tokens_to_ids([*run.added_tokens, *corpus.stop_tokens])
    used = [*corpus.used_tokens.anywhere, *named, tokenizer.eos_token_id]
    if run.has_score_head:
        used.append(padding_id(tokenizer))
    needed = 1 + max(used)

    ids_beyond_rows = set(range(rows, len(tokenizer)))
    has_ordinary_tokens_beyond = not ids_beyond_rows.issubset(tokenizer.added_tokens_decoder)
    is_another_tokenizer = run.tokenizer_name not in (None, run.name)
    grows = needed > rows or has_ordinary_tokens_beyond or is_another_tokenizer or not run.loading.grows_only_as_needed
    if is_longer and grows:
        return len(tokenizer)
    return needed


def rows_of(model: PreTrainedModel) -> int:
    """The number of tokens that the model has an embedding for."""
    return shape_of(model.get_input_embeddings().weight)[0]


def _end_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The tables at the two ends of the model: the embeddings and, unless it has a score head, the LM head."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [module for module in ends if module is not None]


def token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The embeddings, the LM head, and any further table of tokens, such as Gemma 4's per-layer embeddings."""
    tables = _end_tables(model)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module not in tables and shape_of(module.weight)[0] == rows_of(model):
            tables.append(module)
    return tables


def resize(model: PreTrainedModel, size: int, only_ends: bool) -> list[int]:
    """Give the tables this many rows, and return the new token ids. New rows start at the mean of the old ones.

    With `only_ends`, those of any further table stay random.
    """
    old_size = rows_of(model)
    if size == old_size:
        return []
    old_rows = {name: shape_of(tensor)[0] for name, tensor in model.named_parameters() if shape_of(tensor)}
    model.resize_token_embeddings(size, mean_resizing=False)

    of_ends: set[nn.Parameter] = set()
    for module in _end_tables(model):
        of_ends.update(module.parameters())
    for name, parameter in model.named_parameters():
        first_new_row = old_rows.get(name)
        if first_new_row is None or shape_of(parameter)[0] <= first_new_row:
            continue
        if only_ends and parameter not in of_ends:
            continue
        # The mean is over rows that lie on all ranks, so the table is gathered, and sharded again after the write.
        with torch.no_grad(), gathered([parameter], writes=True):
            parameter[first_new_row:] = parameter[:first_new_row].mean(0, dtype=torch.float32)
    return list(range(old_size, size))
