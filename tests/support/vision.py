"""Tiny random models that see, with their families' real processors and chat templates, and the oracle for them."""

import json
import random
import re
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import templates, tiny
from zerotune.data.images.processor_class import load_processor

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "merge_size": 2,
    "size": {"shortest_edge": 128, "longest_edge": 1600},
}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


class Family(NamedTuple):
    template: str
    text: dict
    vision: dict
    ids: dict
    """The config's keys for token ids, with their tokens."""
    pixels: dict
    processor: dict
    tokens: tuple = ()
    named_tokens: dict = {}
    config: dict = {}
    eos: str = "</s>"


FAMILIES = {
    "qwen3_5": Family(
        "qwen3_5_nothink",
        _TEXT
        | {"rope_parameters": _MROPE, "layer_types": ["linear_attention", "full_attention"]}
        | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
        | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        _QWEN_VIT | {"patch_size": 4, "num_position_embeddings": 16},
        _QWEN_TOKENS,
        _QWEN_PIXELS,
        {"processor_class": "Qwen3VLProcessor"},
        eos="<|im_end|>",
    ),
    "qwen3_vl": Family(
        "qwen3_vl",
        _TEXT | {"rope_parameters": _MROPE, "num_hidden_layers": 3},  # Each level of features needs a layer after it.
        _QWEN_VIT | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        _QWEN_TOKENS,
        _QWEN_PIXELS,
        {"processor_class": "Qwen3VLProcessor"},
        eos="<|im_end|>",
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl",
        _TEXT | {"rope_parameters": _MROPE, "num_attention_heads": 2},
        _QWEN_VIT | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        _QWEN_TOKENS,
        _QWEN_PIXELS,
        {"processor_class": "Qwen2_5_VLProcessor"},
        eos="<|im_end|>",
    ),
    "gemma3": Family(
        "gemma3",
        _TEXT | _SLIDING | {"query_pre_attn_scalar": 8},
        _VIT | {"image_size": 24, "vision_use_head": False},
        {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        ("<start_of_turn>", "<end_of_turn>"),
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"mm_tokens_per_image": 9},
    ),
    "gemma4": Family(
        "gemma4",
        _TEXT
        | _SLIDING
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision"},
        _VIT | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 128},
        {"image_token_id": "<|image|>", "video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
        {"processor_class": "Gemma4Processor", "feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        ("<|turn>", "<turn|>", "<|channel>", "<channel|>"),
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
    ),
    "mistral3": Family(
        "mistral_medium_3_5",
        _TEXT | {"model_type": "mistral", "sliding_window": None},
        _VIT | {"model_type": "pixtral", "image_size": 64},
        {"image_token_index": "[IMG]"},
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 40}},
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        ("[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"),
    ),
    "llava": Family(
        "llava_next",
        _TEXT | {"model_type": "llama"},
        _VIT | {"model_type": "clip_vision_model", "image_size": 12},
        {"image_token_index": "<image>"},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 12}, "crop_size": 12},
        {"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
    ),
    "idefics3": Family(
        "idefics3",
        _TEXT | {"model_type": "llama"},
        _VIT | {"image_size": 16},
        {"image_token_id": "<image>"},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        ("<fake_token_around_image>", "<global-img>", "<|begin_of_text|>", *_TILES),
        config={"pad_token_id": 3},
        eos="<end_of_utterance>",
    ),
}


def save(folder, name, seed=0, **text_changes):
    """The model, with its processor's files as the hub has them."""
    family = FAMILIES[name]
    template = templates.source(family.template)
    template = re.sub(
        r"(set default_system_message = )'.*?' -?%}", r"\1'' %}", template, flags=re.DOTALL
    )  # It is long.
    tokenizer = tiny.tokenizer(bos=name.startswith(("gemma", "mistral")), template=template)
    tokens = [*family.ids.values(), *family.tokens, *family.named_tokens.values(), family.eos]
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.eos_token = family.eos
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | family.named_tokens))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.pixels | family.processor))
    (folder / "processor_config.json").write_text(json.dumps(family.processor))

    text = family.text | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | text_changes
    if "hidden_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = len(tokenizer)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.ids.items()}
    config = AutoConfig.for_model(name, text_config=text, vision_config=dict(family.vision), **ids, **family.config)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for key, parameter in model.named_parameters():  # Small or zero weights would hide mistakes behind them.
            if parameter.dim() > 1:
                parameter.normal_(std=0.15)
            elif name == "gemma4" and "q_norm" in key:  # Its logits have no scale, and would magnify rounding errors.
                parameter.fill_(0.3)
            elif key.endswith("A_log"):  # A state that fades within a token leaves its gates' gradients to rounding.
                parameter.uniform_(-3, -1)
    model.save_pretrained(folder)
    return folder


def load(folder, trains_vision=True):
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    for parameter in tower_parameters(model):
        parameter.requires_grad_(bool(trains_vision))
    return model.eval()


def processor(folder):
    """Without torchvision, `AutoProcessor` refuses some of these families."""
    return load_processor(str(folder), None, AutoConfig.from_pretrained(folder).model_type)


def tower_parameters(model):
    text = ("language_model.", "text_model.", "lm_head.")
    return [tensor for name, tensor in model.named_parameters() if not any(part in name for part in text)]


def picture(seed, size=(24, 24)):
    """Coarse noise, which is still there after resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR)


def user(text, images=1):
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


_SIZES = [(24, 24), (24, 24), (40, 16), (17, 33)]
_IMAGES_OF_ROWS = [[0], [1], [0], [], [2, 3], [], [3], [1, 1], [], [], [2]]
"""The first two rows differ only in their pixels. In steps of five, the last row leaves a rank idle."""


def rows(folder, kind="single"):
    """Eleven rows in TRL's layout. Their pictures are written to the folder."""
    folder.mkdir(exist_ok=True)
    for index, size in enumerate(_SIZES):
        picture(index, size).save(folder / f"{index}.png")
    made = []
    for index, images in enumerate(_IMAGES_OF_ROWS):
        rng = random.Random(max(1, index))
        good = [assistant("yes " + tiny.sentence(rng, 1, 6))]
        bad = [assistant("no " + tiny.sentence(rng, 1, 6))]
        answers = {
            "single": {"completion": good},
            "pair": {"chosen": good, "rejected": bad},
            "labelled": {"completion": good if index % 3 else bad, "label": bool(index % 3)},
            "prompt": {},
        }
        prompt = [user(tiny.sentence(rng, 2, 8), len(images))]
        made.append({"prompt": prompt, **answers[kind], "images": [f"{image}.png" for image in images]})
    return made


class Oracle:
    """The model's own processor and forward pass, on one sequence at a time."""

    def __init__(self, model_folder, image_folder):
        self.processor = processor(model_folder)
        self.image_folder = image_folder
        self.stops = self.processor.tokenizer.convert_tokens_to_ids(
            [self.processor.tokenizer.eos_token, "<end_of_turn>", "<turn|>"]
        )

    def inputs(self, messages, names, generation=False):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=generation)
        images = [Image.open(self.image_folder / name) for name in names]
        return self.processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")

    def logits_after(self, model, prompt, names, answer):
        """The logits that predict these token ids, after the prompt as it is served."""
        inputs = dict(self.inputs(prompt, names, generation=True))
        start = inputs["input_ids"].shape[1]
        answer = torch.tensor([answer])
        endings = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
        for key in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], endings.get(key, torch.zeros_like(answer))], 1)
        return model(**inputs, use_cache=False).logits[0, start - 1 : -1].float()

    def logps_after(self, model, prompt, names, answer):
        logps = self.logits_after(model, prompt, names, answer).log_softmax(-1)
        return logps.gather(1, torch.tensor(answer)[:, None])[:, 0]

    def answer_ids(self, row, side):
        """The answer's tokens up to its stop token."""
        whole = self.processor.apply_chat_template(row["prompt"] + row[side])
        prompt = self.processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
        ids = self.processor.tokenizer(whole.removeprefix(prompt), add_special_tokens=False)["input_ids"]
        return ids[: 1 + next(index for index, token in enumerate(ids) if token in self.stops)]

    def logps(self, model, row, side):
        return self.logps_after(model, row["prompt"], row["images"], self.answer_ids(row, side))

    def sft(self, model, rows):
        return -torch.cat([self.logps(model, row, "completion") for row in rows]).mean()

    def dpo(self, reference):
        def log_ratio(model, row, side):
            with torch.no_grad():
                before = self.logps(reference, row, side)
            return (self.logps(model, row, side) - before).sum()

        def loss(model, rows):
            margins = [log_ratio(model, row, "chosen") - log_ratio(model, row, "rejected") for row in rows]
            return -logsigmoid(0.1 * torch.stack(margins)).mean()

        return loss
