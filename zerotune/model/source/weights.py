"""The tensors of the checkpoint that a model is loaded from, as plain tensors even where they are stored quantized."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict

from zerotune.formats import Json
from zerotune.model.source import fp8_scales
from zerotune.model.source.accounting import Ledger, differ
from zerotune.model.source.download import weight_files

_BNB_PART = re.compile(r"(.+?)\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.\w+)")
_ACTIVATION_SCALE = re.compile(r"[._](activation|input|q|k|v|kv|prob)_scale$|\.qscale_act$")
_MXFP4_BLOCK = 32

BNB_4BIT = "bitsandbytes 4-bit"
READABLE = (BNB_4BIT, "MXFP4", "FP8")


def quantization(config: PreTrainedConfig) -> Json:
    """The config's description of how the weights are quantized. It is empty if they are not."""
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    if hasattr(found, "to_dict"):
        return found.to_dict()
    return dict(found or {})


def stored_format(config: PreTrainedConfig) -> str | None:
    """The name of the format that the weights are quantized in, if they are."""
    described = quantization(config)
    if not described:
        return None
    if described.get("load_in_4bit"):
        return BNB_4BIT
    if described.get("load_in_8bit"):
        return "bitsandbytes 8-bit"
    method = str(described.get("quant_method"))
    if method == "fp8" or (method == "compressed-tensors" and described.get("format") == "float-quantized"):
        return "FP8"
    if method == "mxfp4":
        return "MXFP4"
    return method


class _Quantized(NamedTuple):
    shape: tuple[int, ...]
    dequantize: Callable[[], Tensor]


def _from_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> _Quantized:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # Each group is 32 inputs in 16 bytes. The dequantized tensor is transposed, to [experts, inputs, outputs].
    experts, outputs, groups, _ = blocks.shape
    dequantize = functools.partial(convert_moe_packed_tensors, blocks, scales, dtype=dtype)
    return _Quantized((experts, groups * _MXFP4_BLOCK, outputs), dequantize)


def _from_bnb(values: Tensor, parts: dict[str, Tensor]) -> _Quantized:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict(parts, values.device)
    return _Quantized(tuple(state.shape), functools.partial(dequantize_4bit, values, state))


class WeightSource(Mapping[str, Tensor]):
    """The tensors by their names in the files. The files are mapped, so a tensor is read only when it is used."""

    def __init__(self, name: str, revision: str | None, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        """`dtype` is what quantized tensors are turned into."""
        self.dtype = dtype
        self._tensors: dict[str, Tensor | _Quantized] = {}
        self._problems: list[tuple[str, str]] = []
        stored: dict[str, Tensor] = {}
        for file in weight_files(name, revision):
            for key, tensor in load_state_dict(str(file)).items():
                if key in stored and differ(stored[key], tensor):
                    self._problems.append(("stored twice, with different values", key))
                stored[key] = tensor
        self._tensors.update(stored)

        format = stored_format(config)
        if format == "FP8":
            self._join_fp8(stored, fp8_scales.declared_blocks(quantization(config)))
        elif format == "MXFP4":
            self._join_mxfp4(stored)
        elif format == BNB_4BIT:
            self._join_bnb(stored)
        if format:  # Training does not quantize activations.
            self._tensors = {key: value for key, value in self._tensors.items() if not _ACTIVATION_SCALE.search(key)}

    def _join_fp8(self, stored: dict[str, Tensor], declared: list[tuple[int, ...]]) -> None:
        """A tensor without scales stays as it is stored, which the audit refuses."""
        for key, values in stored.items():
            scale_key = next((name for name in fp8_scales.scale_names(key) if name in stored), None)
            if not fp8_scales.is_fp8(values) or scale_key is None:
                continue
            scales = stored[scale_key]
            block = fp8_scales.block_size(values.shape, scales, declared)
            if block is None or not (scales.is_floating_point() or scales.dtype == torch.uint8):
                sizes = f"{list(scales.shape)} in {scales.dtype} for the weights {list(values.shape)}"
                self._problems.append(("scales that do not fit the block size", f"{scale_key} ({sizes})"))
            else:
                dequantize = functools.partial(fp8_scales.scaled, values, scales, block)
                self._tensors[key] = _Quantized(values.shape, dequantize)
            del self._tensors[scale_key]

    def _join_mxfp4(self, stored: dict[str, Tensor]) -> None:
        for key, blocks in stored.items():
            name = key.removesuffix("_blocks")
            scales = stored.get(f"{name}_scales")
            if name == key or scales is None:
                continue
            if blocks.dim() != 4 or blocks.shape[:3] != scales.shape or {blocks.dtype, scales.dtype} != {torch.uint8}:
                self._problems.append(("scales that do not fit the block size", f"{name}_scales"))
            else:
                self._tensors[name] = _from_mxfp4(blocks, scales, self.dtype)
            del self._tensors[key]
            del self._tensors[f"{name}_scales"]

    def _join_bnb(self, stored: dict[str, Tensor]) -> None:
        parts_by_weight: dict[str, dict[str, Tensor]] = {}
        for key, tensor in stored.items():
            match = _BNB_PART.fullmatch(key)
            if match is None:
                continue
            weight_key, part_name = match.groups()
            if weight_key in stored:
                parts_by_weight.setdefault(weight_key, {})[part_name] = tensor
                del self._tensors[key]
        for key, parts in parts_by_weight.items():
            try:
                self._tensors[key] = _from_bnb(stored[key], parts)
            except (KeyError, ValueError):
                self._problems.append(("stored in 4 bits, without all of its scales", key))

    def report_to(self, ledger: Ledger) -> None:
        """Record what is wrong with the files themselves."""
        for problem, example in self._problems:
            ledger.note(problem, example)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, key: str) -> Tensor:
        stored = self._tensors[key]
        if isinstance(stored, _Quantized):
            return stored.dequantize().to(self.dtype)
        return stored

    def header(self, key: str) -> Tensor:
        """A tensor with the shape and dtype of `self[key]`, for which nothing is read or dequantized."""
        stored = self._tensors[key]
        if isinstance(stored, _Quantized):
            return torch.empty(stored.shape, dtype=self.dtype, device="meta")
        return stored

    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype of each tensor."""
        return {key: self.header(key).dtype for key in self}

    def slices(self) -> dict[str, "_Unread"]:
        """A state dict for `from_pretrained`, which then dequantizes one tensor at a time."""
        return {key: _Unread(self, key) for key in self}


class _Unread:
    """Stands in for a safetensors slice, which transformers reads by indexing it."""

    def __init__(self, source: WeightSource, key: str) -> None:
        self.source = source
        self.key = key

    def __getitem__(self, _: object) -> Tensor:
        return self.source[self.key].clone()  # Training must not write to the mapped file's pages.
