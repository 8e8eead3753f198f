"""The parts of a multimodal model that text never passes through, such as a vision tower and its projector."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from zerotune.model.structure.skeleton import decoder_layers, holds, text_decoder


class Absent(nn.Module):
    """Stands where a tower would be."""

    def forward(self, *_: object, **__: object) -> None:
        """A model that gets here cannot train on text alone."""
        raise RuntimeError("it runs a vision or audio tower even on text")


class _ReachedTheLayers(Exception):
    pass


def is_multimodal(model: PreTrainedModel) -> bool:
    """Whether the model's config has a part for text, and others beside it."""
    return bool(model.config.sub_configs) and (
        model.config.get_text_config() is not model.config or model.input_modalities not in ("text", ("text",))
    )


def _beside_the_text(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are neither the text decoder nor the head, and other models inside the decoder."""
    decoder, layers = text_decoder(model), decoder_layers(text_decoder(model))
    kept = (decoder, model.get_output_embeddings(), getattr(model, "score", None), *layers[:1])
    inside, found = set(decoder.modules()), list[str]()
    for name, module in model.named_modules():
        is_candidate = module not in inside or isinstance(module, PreTrainedModel)
        is_new = not name.startswith(tuple(f"{outer}." for outer in found))
        if is_candidate and is_new and list(module.parameters()) and not any(holds(module, part) for part in kept):
            found.append(name)
            yield name, module


def find(skeleton: PreTrainedModel) -> tuple[str, ...]:
    """The names of the towers. A forward pass up to the first layer shows which candidates text does need."""
    if not is_multimodal(skeleton):
        return ()
    candidates, called = dict(_beside_the_text(skeleton)), set[nn.Module]()

    def stop(*_: object) -> None:
        raise _ReachedTheLayers

    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):  # It also ends where a value is needed.
        stack.enter_context(decoder_layers(text_decoder(skeleton))[0].register_forward_pre_hook(stop))
        for module in candidates.values():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        skeleton(input_ids=torch.zeros(1, 4, dtype=torch.int64, device="meta"), use_cache=False)
    return tuple(name for name, module in candidates.items() if module not in called)


def remove(model: PreTrainedModel, names: Sequence[str]) -> None:
    """Take the towers out of the model."""
    for name in names:
        model.set_submodule(name, Absent())


def removed(model: nn.Module) -> list[str]:
    """The names of the towers that were taken out."""
    return [name for name, module in model.named_modules() if isinstance(module, Absent)]


def freeze_remains(model: PreTrainedModel) -> None:
    """Freeze what is left of the other modalities, which weight decay would otherwise shrink."""
    if not is_multimodal(model):
        return
    decoder = text_decoder(model)
    wrappers = [module for module in model.modules() if holds(module, decoder) and module is not decoder]
    for parameter in (parameter for module in wrappers for parameter in module.parameters(recurse=False)):
        parameter.requires_grad_(False)
    for _, module in _beside_the_text(model):
        module.requires_grad_(False)
