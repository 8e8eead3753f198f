"""Make dynamic scaling depend only on the present forward pass.

transformers keeps the frequencies of the longest sequence so far, until one fits in the trained length again. A long
example's loss would then depend on what its rank ran before it, and would differ from that of a newly loaded model.
"""

from torch import nn

_LONGEST_SO_FAR = "max_seq_len_cached"
"""A rotary module has this attribute, and may have one per layer type that ends in it."""


def _forget_longest(rotary: nn.Module, _inputs: object) -> None:
    attributes = vars(rotary)
    for name, longest in attributes.items():
        if name.endswith(_LONGEST_SO_FAR) and longest > attributes["original_max_seq_len"]:
            attributes[name] = 0  # Any sequence is longer, so its frequencies are computed anew.


def make_stateless(model: nn.Module) -> None:
    """Hook each rotary module that has dynamic scaling."""
    for module in model.modules():
        attributes = vars(module)
        # The type is a name, or a dict of names by layer type.
        if "dynamic" in str(attributes.get("rope_type")) and "original_max_seq_len" in attributes:
            module.register_forward_pre_hook(_forget_longest)
