"""Random models with Qwen3-VL's architecture and processor, and generated pictures, all made without a network."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from bench.synthetic import word_tokenizer
from zerotune.distributed import device as devices
from zerotune.formats import Json

_PATCH = 16
_MERGE = 2
PIXELS_PER_TOKEN = (_PATCH * _MERGE) ** 2


class VisionShape(NamedTuple):
    text: Json
    tower: Json


def _text(hidden: int, mlp: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> Json:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    }


def _tower(hidden: int, layers: int, heads: int, deepstack: list[int]) -> Json:
    return {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "depth": layers,
        "num_heads": heads,
        "deepstack_visual_indexes": deepstack,
    }


VISION_SHAPES = {
    "2b": VisionShape(_text(2048, 6144, 28, 16, 8, 151936), _tower(1024, 24, 16, [5, 11, 17])),  # Qwen3-VL-2B
    # This has a quarter of Qwen3-VL-4B's widths. On an image of 300 tokens, its tower takes 0.6 times the FLOPs of the
    # decoder's forward pass. That ratio is 1.1 for the 2B model, 0.4 for the 4B and 0.3 for the 8B.
    "small": VisionShape(_text(640, 2432, 6, 8, 2, 8192), _tower(256, 3, 4, [1])),
    "tiny": VisionShape(_text(32, 64, 2, 2, 1, 2048), _tower(16, 1, 2, [0])),
}
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": _PATCH,
    "merge_size": _MERGE,
    "size": {"shortest_edge": PIXELS_PER_TOKEN, "longest_edge": 16384 * PIXELS_PER_TOKEN},
}


def write_vision_model(folder: Path, shape: str) -> None:
    """The weights are stored, so that every trainer starts from the same ones."""
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", *_TOKENS.values()], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))

    text, tower = VISION_SHAPES[shape]
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id},
        vision_config=tower | {"patch_size": _PATCH, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in _TOKENS.items()},
    )
    torch.manual_seed(0)
    with devices.local_device():  # Drawing billions of numbers on the host would take minutes.
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def picture(seed: int, width: int, height: int) -> Image.Image:
    """Smooth patches of colour under a fine grain, so that its file has about the size of a photograph's."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(16, 240, (6, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, 16, smooth.shape, np.uint8))
