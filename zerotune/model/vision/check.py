"""The self-check on images: a small tree with two of them, against the model's own forward on each sequence."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zerotune.data.example import Example, TokenSequence
from zerotune.data.images.processor import GRID, TOKEN_TYPES, Processed
from zerotune.data.images.record import StoredImage, locate
from zerotune.kernels.choice import close
from zerotune.model.path import ForwardPath
from zerotune.model.structure.skeleton import body, decoder_layers
from zerotune.model.vision.reader import ImageReader
from zerotune.model.vision.tower import ENCODER_OUTPUTS, stacked
from zerotune.packing.batch import collate

_OPENING_TOKENS = 3
_ANSWER_TOKENS = (3, 2)


def _is_visible(mask: object, query: int, key: int) -> bool:
    """A model that builds no mask attends causally."""
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return key <= query
    entry = mask[0, 0, query, key]
    return bool(entry if mask.dtype == torch.bool else entry == 0)


class ImageCheck:
    """The probe has the same text before and after both images, so only their pixels and shapes tell them apart."""

    def __init__(self, model: PreTrainedModel, reader: ImageReader) -> None:
        self.model = model
        self.reader = reader
        self.device = reader.tower.device
        self.examples = [self._example(index, probe) for index, probe in enumerate(reader.probes)]
        self.expected: list[Tensor] = []
        self.features: dict[str, Tensor] = {}
        self.two_way_layers: set[int] = set()

    def _example(self, index: int, probe: Processed) -> Example:
        vocabulary = self.model.config.get_text_config().vocab_size
        random = np.random.RandomState(0)
        opening, *answers = [
            random.randint(vocabulary // 8, vocabulary // 2, count, np.int32)
            for count in (_OPENING_TOKENS, *_ANSWER_TOKENS)
        ]
        prompt = np.concatenate([opening, probe.tokens["input_ids"][0].numpy()])
        placeholders = self.reader.processor.placeholders_in(probe)
        image = StoredImage(str(index) * 32, "", "", "", "", 0, 0, placeholders, probe.grid)
        return Example.of(prompt, *answers, images=locate(prompt, self.reader.placeholder, [image]))

    def _own_inputs(self, sequence: TokenSequence, probe: Processed) -> dict[str, Tensor]:
        """What the processor would give the model for this sequence, apart from the pixels."""
        inputs = {"input_ids": torch.from_numpy(sequence.input_ids).long()[None]}
        after = len(sequence) - _OPENING_TOKENS - probe.tokens["input_ids"].shape[1]
        for name in probe.tokens.keys() & TOKEN_TYPES:
            inputs[name] = nn.functional.pad(probe.tokens[name], (_OPENING_TOKENS, after))
        if GRID in probe.pixels:
            inputs[GRID] = probe.pixels[GRID]
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def _own_hidden(self, sequence: TokenSequence, probe: Processed, output: object) -> Tensor:
        """It also reads from each layer's mask whether an image's first token sees the next."""
        first = sequence.images[0].start
        index_of = {layer: index for index, layer in enumerate(decoder_layers(self.model))}

        def read_mask(layer: nn.Module, _: object, kwargs: dict[str, object]) -> None:
            if _is_visible(kwargs.get("attention_mask"), first, first + 1):
                self.two_way_layers.add(index_of[layer])

        inputs = self._own_inputs(sequence, probe) | {ENCODER_OUTPUTS: {"image": output}}
        with contextlib.ExitStack() as hooks:
            for layer in index_of:
                hooks.enter_context(layer.register_forward_pre_hook(read_mask, with_kwargs=True))
            return body(self.model)(**inputs, use_cache=False).last_hidden_state[0]

    def run_own_forward(self) -> None:
        """Call this first, while the model has its own attention."""
        tower = self.reader.tower
        features = []
        for example, probe in zip(self.examples, self.reader.probes, strict=True):
            output = tower.own_output(probe.pixels)
            features.append(tower.features_in(output))
            self.expected += [self._own_hidden(sequence, probe, output) for sequence in example.sequences]
        if self.reader.is_in_model:  # In training, it then runs on several images at once.
            together = tower(stacked([probe.pixels for probe in self.reader.probes]))
            features = list(together.split([own.shape[1] for own in features], 1))
        self.features = {example.images[0].digest: own for example, own in zip(self.examples, features, strict=True)}

    def agrees(self, path: ForwardPath, backends: Sequence[str]) -> bool:
        """Whether a packed row or, with no back ends, a padded batch gives the model's own hidden states."""
        path = replace(path, backends=tuple(backends), two_way_layers=frozenset(self.two_way_layers))
        batch = collate(self.examples, path.layout, rope_positions=self.reader.rope_positions).to(self.device)
        assert batch.images is not None and batch.groups is not None
        features = torch.cat([self.features[image.digest] for image in batch.images.distinct], 1)
        inputs = path.inputs(self.model, batch) | self.reader.with_features(batch, features)
        hidden = body(self.model)(**inputs).last_hidden_state.flatten(0, 1)
        # `groups.slots` lists the slots of each sequence in turn.
        by_sequence = hidden[batch.groups.slots].split(list(map(len, self.expected)))
        return all(map(close, by_sequence, self.expected))
