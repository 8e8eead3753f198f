"""The tensors of the checkpoint that a model is loaded from, as plain tensors even where they are stored quantized."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict

from zerotune.formats import Json
from zerotune.model.download import weight_files

_BNB_PART = r"\.(?:absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.\w+)"
_PART = re.compile(rf"(.+?)(_blocks|_scales|_scale_inv|_scale|{_BNB_PART})")
_ACTIVATION_SCALE = re.compile(r"[._](activation|input|k|v)_scale$")


def quantization(config: PreTrainedConfig) -> Json:
    """The config's description of how the weights are quantized. It is empty if they are not."""
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return found.to_dict() if hasattr(found, "to_dict") else dict(found or {})


def stored_format(config: PreTrainedConfig) -> str | None:
    """The name of the format that the weights are quantized in, if they are."""
    if not (described := quantization(config)):
        return None
    if described.get("load_in_4bit") or described.get("load_in_8bit"):
        return f"bitsandbytes {4 if described.get('load_in_4bit') else 8}-bit"
    method = str(described.get("quant_method"))
    is_fp8 = method == "compressed-tensors" and described.get("format") == "float-quantized"
    return "FP8" if is_fp8 else {"fp8": "FP8", "mxfp4": "MXFP4"}.get(method, method)


BNB_4BIT = "bitsandbytes 4-bit"
READABLE = (BNB_4BIT, "MXFP4", "FP8")


def _scaled(values: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """The scales are one for the tensor, one for each row, or one for each block of a matrix."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    scales = scales.reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    for dim in (-2, -1):
        if scales.shape[dim] > 1:
            size = block[dim] if block else -(-values.shape[dim] // scales.shape[dim])
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.float().mul_(scales)


class Source(Mapping[str, Tensor]):
    """The tensors by their names in the files. The files are mapped, so a tensor is read only when it is used."""

    def __init__(self, name: str, revision: str | None, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        """`dtype` is what quantized tensors are turned into."""
        self.dtype, self.block = dtype, quantization(config).get("weight_block_size")
        stored = {key: one for file in weight_files(name, revision) for key, one in load_state_dict(str(file)).items()}
        self.parts: dict[str, dict[str, Tensor]] = {}
        is_quantized = stored_format(config) is not None
        for key, tensor in stored.items():
            part = _PART.fullmatch(key) if is_quantized else None
            if part and (part[1] in stored or f"{part[1]}_blocks" in stored):
                self.parts.setdefault(part[1], {})[part[2]] = tensor
            elif not (is_quantized and _ACTIVATION_SCALE.search(key)):
                self.parts.setdefault(key, {})[""] = tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, key: str) -> Tensor:
        parts = dict(self.parts[key])
        if "_blocks" in parts:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=self.dtype)
        values = parts.pop("")
        if ".absmax" in parts:
            from bitsandbytes.functional import QuantState, dequantize_4bit

            state = QuantState.from_dict({name[1:]: part for name, part in parts.items()}, values.device)
            return dequantize_4bit(values, state).to(self.dtype)
        return _scaled(values, parts.popitem()[1], self.block).to(self.dtype) if parts else values

    def slices(self) -> dict[str, "_Unread"]:
        """A state dict for `from_pretrained`, which then dequantizes one tensor at a time."""
        return {key: _Unread(self, key) for key in self}


class _Unread:
    def __init__(self, source: Source, key: str) -> None:
        self.source, self.key = source, key

    def __getitem__(self, _: object) -> Tensor:
        return self.source[self.key].clone()  # Training must not write to the mapped file's pages.
