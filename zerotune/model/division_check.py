"""Whether ranks can divide a model's rows among them, and still compute exactly what one rank would."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from zerotune.errors import UserError
from zerotune.kernels.choice import close
from zerotune.model import selfcheck
from zerotune.model.layers import undisturbed
from zerotune.model.path import ForwardPath
from zerotune.model.rope.dynamic import rotary_modules
from zerotune.model.structure.skeleton import decoder_layers
from zerotune.packing.batch import collate
from zerotune.packing.scan import SHORTEST_NODE
from zerotune.packing.shard import FEWEST_TOKENS, RowShard

RUNS_PADDED = "it runs on the padded path"


def refusal(class_name: str, reason: str, is_asked: bool) -> UserError:
    """The error for a model whose rows cannot be divided, though the user has asked for it or they need it to fit."""
    problem = f"the rows of {class_name} cannot be divided among ranks exactly, because {reason}"
    if is_asked:
        return UserError(f"--sequence_parallel: {problem}. Leave the option out.")
    return UserError(
        f"the longest example does not fit on one device, and {problem}. "
        "`zerotune plan --sequence_parallel 1` shows what would fit."
    )


def _known_obstacle(model: PreTrainedModel, path: ForwardPath) -> str | None:
    if not path.backends:
        return RUNS_PADDED
    if path.has_unshared_modules:
        return f"its {' and '.join(path.unshared_kinds) or 'sparse attention'} must see whole sequences"
    if path.runs_examples_alone and any(map(rotary_modules, decoder_layers(model))):
        return "each of its layers scales its rotary embeddings by the length of the row"
    return None


def obstacle(
    model: PreTrainedModel,
    path: ForwardPath,
    ranks: int,
    rank: int,
    device: torch.device,
    any_rank: Callable[[object], object],
) -> str | None:
    """Why a group of this many `ranks` cannot divide a row, or None if the self-check's probe comes out the same."""
    known = _known_obstacle(model, path)
    if known:
        return known
    vocabulary = model.config.get_text_config().vocab_size
    examples = selfcheck.probe(vocabulary, prefix=max(SHORTEST_NODE + 1, FEWEST_TOKENS * ranks))
    whole = collate(examples, "tree").to(device)
    shard = RowShard.of_whole_row(whole.input_ids.numel(), ranks, rank % ranks)
    divided = collate(examples, "tree", shard=shard).to(device)
    with undisturbed(model, device):
        expected, _ = selfcheck.run_packed(model, whole, path.backends)
        own, _ = selfcheck.run_packed(model, divided, path.backends)
        agrees = close(shard.whole(own[0]), expected[0])
    # Near the tolerance the ranks could disagree, and would then hang.
    if any_rank(not agrees):
        return "its output on a divided row differs from its own"
    return None
