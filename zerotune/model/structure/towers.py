"""The parts of a multimodal model that text never passes through, such as a vision tower and its projector."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence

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
    if not model.config.sub_configs:
        return False
    return model.config.get_text_config() is not model.config or model.input_modalities not in ("text", ("text",))


def _beside_the_text(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are neither the text decoder nor the head, and other models inside the decoder."""
    decoder = text_decoder(model)
    layers = decoder_layers(decoder)
    heads = [head for head in (model.get_output_embeddings(), getattr(model, "score", None)) if head is not None]
    kept = (decoder, *heads, *layers[:1])
    in_decoder = set(decoder.modules())
    found_prefixes: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if module in in_decoder and not isinstance(module, PreTrainedModel):
            continue
        if any(holds(head, module) for head in heads):  # peft puts modules of its own inside a head.
            continue
        if name.startswith(found_prefixes) or not list(module.parameters()):
            continue
        if not any(holds(module, part) for part in kept):
            found_prefixes += (f"{name}.",)
            yield name, module


def find(skeleton: PreTrainedModel) -> tuple[str, ...]:
    """The names of the towers. A forward pass up to the first layer shows which candidates text does need."""
    if not is_multimodal(skeleton):
        return ()
    candidates = dict(_beside_the_text(skeleton))
    called = set[nn.Module]()

    def stop(*_: object) -> None:
        raise _ReachedTheLayers

    def note_call(module: nn.Module, _: object) -> None:
        called.add(module)

    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):  # It also ends where a value is needed.
        first_layer = decoder_layers(text_decoder(skeleton))[0]
        stack.enter_context(first_layer.register_forward_pre_hook(stop))
        for module in candidates.values():
            stack.enter_context(module.register_forward_pre_hook(note_call))
        skeleton(input_ids=torch.zeros(1, 4, dtype=torch.int64, device="meta"), use_cache=False)
    return tuple(name for name, module in candidates.items() if module not in called)


def remove(model: PreTrainedModel, names: Sequence[str]) -> None:
    """Take the towers out of the model."""
    for name in names:
        model.set_submodule(name, Absent())


def removed(model: nn.Module) -> list[str]:
    """The names of the towers that were taken out."""
    return [name for name, module in model.named_modules() if isinstance(module, Absent)]


def is_for_images(name: str) -> bool:
    """Whether the tower of this name is for images. The others are for sound."""
    return not re.search("audio|speech", name)


def of_images(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The vision tower and its projector by their names, if the model has them."""
    if not is_multimodal(model):
        return {}
    return {name: module for name, module in _beside_the_text(model) if is_for_images(name)}


def has_vision_tower(model: PreTrainedModel) -> bool:
    """Whether it has all that images need. Some models also run a part of that on text, and so never lose it."""
    return bool(of_images(model)) and not any(map(is_for_images, removed(model)))


def all_but_images(skeleton: PreTrainedModel) -> tuple[str, ...]:
    """The names of the modules without which the model still turns pixels into embeddings."""
    decoder = text_decoder(skeleton)
    unneeded = [*decoder.children(), skeleton.get_output_embeddings(), getattr(skeleton, "score", None)]
    unneeded += [module for name, module in _beside_the_text(skeleton) if not is_for_images(name)]
    needed = of_images(skeleton).values()
    return tuple(name for name, module in skeleton.named_modules() if module in unneeded and module not in needed)


def freeze_remains(model: PreTrainedModel, trained: Collection[str] = ()) -> None:
    """Freeze what is left of the other modalities, which weight decay would otherwise shrink, but for `trained`."""
    if not is_multimodal(model):
        return
    decoder = text_decoder(model)
    for module in model.modules():
        wraps_decoder = holds(module, decoder) and module is not decoder
        if wraps_decoder:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    for name, module in _beside_the_text(model):
        if name not in trained:
            module.requires_grad_(False)
