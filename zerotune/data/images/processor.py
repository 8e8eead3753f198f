"""A model's own processor, which makes an image's pixel tensors and its placeholder tokens."""

import copy
import functools
import json
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash
from PIL import Image

from zerotune import console
from zerotune.data.images import files
from zerotune.data.images.processor_class import load_processor, stored_settings
from zerotune.data.images.record import RowImage, StoredImage
from zerotune.data.images.resolution import limited_settings
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.options.resolved import ModelSpec
from zerotune.preprocess.fields import BadRow

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

GRID = "image_grid_thw"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_LIKELY_AN_EDGE = 4096
_REMEMBERED_SIZES = 256
_REMEMBERED_FILES = 256


class Processed(NamedTuple):
    """What the processor makes of one image."""

    pixels: dict[str, "Tensor"]
    """The arguments of the vision tower."""
    tokens: dict[str, "Tensor"]
    """The other arguments of the model, for a text of only this image."""
    text: str

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.pixels[GRID].flatten().tolist()) if GRID in self.pixels else ()


class _Tokens(NamedTuple):
    text: str
    placeholders: int
    grid: tuple[int, ...]


def processor_home(spec: ModelSpec) -> tuple[str, str | None]:
    """The name and revision of the processor's source. A stored adapter may have changed its base model's."""
    if spec.stored_lora and stored_settings(spec.stored_lora, spec.pinned(spec.stored_lora)):
        return spec.stored_lora, spec.pinned(spec.stored_lora)
    return spec.name, spec.revision


def _config(spec: ModelSpec) -> "PreTrainedConfig":
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(spec.name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)


def why_blind(spec: ModelSpec) -> str | None:
    """Why the model cannot be given images, if it cannot."""
    try:
        placeholder = getattr(_config(spec), "image_token_id", None)
    except (OSError, ValueError):  # A preview needs no config.
        placeholder = None
    if placeholder is None:
        return f"{spec.name} is not a model that reads images"
    if not stored_settings(*processor_home(spec)):
        return f"{spec.name} has no processor for images (preprocessor_config.json)"
    return None


def processor_template(spec: ModelSpec) -> str | dict[str, str] | None:
    """The chat template that serves requests with images. The tokenizer's may be another, for text alone."""
    from transformers import ProcessorMixin

    name, revision = processor_home(spec)
    return ProcessorMixin.get_processor_dict(name, revision=revision)[0].get("chat_template")


class ImageProcessor:
    """Its methods may be called from several threads."""

    def __init__(self, spec: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> None:
        if reason := why_blind(spec):
            raise UserError(f"{spec.flag} {reason}, and the data has some.")
        name, revision = processor_home(spec)
        config = _config(spec)
        self.placeholder: int = config.image_token_id
        self.placeholder_token: str = tokenizer.convert_ids_to_tokens(self.placeholder)
        try:
            # Some processors add tokens to the tokenizer that they are given.
            self._own: Any = load_processor(name, revision, config.model_type, tokenizer=copy.deepcopy(tokenizer))
            self.token: str = self._own.image_token
            """What the chat template writes for an image."""
        except Exception as error:  # Each processor raises its own errors.
            raise UserError(f"the processor of {name} cannot be loaded: {first_line(error)}") from None

        self.settings: Json = {}
        """What --max_pixels changes."""
        if spec.max_pixels:
            self.settings = self.settings_for(spec.max_pixels)
        if spec.max_pixels and not self.settings:
            console.notice(f"--max_pixels has no effect, because the processor of {name} has no limit on the size")
        elif spec.max_pixels and spec.max_pixels <= _LIKELY_AN_EDGE:
            edge = math.isqrt(spec.max_pixels)
            console.notice(f"--max_pixels is an area, so images shrink to about {edge} x {edge} pixels")
        described = json.dumps([stored_settings(name, revision), self.settings], sort_keys=True)
        self.fingerprint = xxhash.xxh3_128_hexdigest(described.encode())
        self._tokens_for = functools.lru_cache(_REMEMBERED_SIZES)(self._tokens_of_size)
        self._sizes: dict[str, tuple[int, int]] = {}

    def settings_for(self, max_pixels: int) -> Json:
        """The settings under which an image has at most this many pixels."""
        return limited_settings(self._own.image_processor, max_pixels) or {}

    def process(self, picture: Image.Image, settings: Json | None = None) -> Processed:
        """Run the processor, with the run's settings unless others are given."""
        outputs = self._own(
            images=[picture],
            text=[self.token],
            add_special_tokens=False,
            return_tensors="pt",
            return_text_replacement_offsets=True,
            **(settings or self.settings),
        )
        pixels = dict(outputs)
        [[replaced]] = pixels.pop("text_replacement_offsets")
        tokens = {key: pixels.pop(key) for key in ("input_ids", "attention_mask", *TOKEN_TYPES) if key in pixels}
        return Processed(pixels, tokens, replaced["replacement"])

    def placeholders_in(self, processed: Processed) -> int:
        """The number of tokens whose embeddings the tower gives."""
        return int((processed.tokens["input_ids"] == self.placeholder).sum())

    def _tokens_of_size(self, width: int, height: int) -> _Tokens:
        """An image's tokens follow from its size. `pixels` checks that for each image that is trained on."""
        try:
            processed = self.process(Image.new("RGB", (width, height), "grey"))
        except Exception as error:
            raise BadRow(f"is refused by the processor at {width} x {height} pixels: {first_line(error)}") from None
        placeholders = self.placeholders_in(processed)
        if not placeholders:
            raise BadRow(f"gets no token from the processor at {width} x {height} pixels")
        return _Tokens(processed.text, placeholders, processed.grid)

    def describe(self, file: files.ImageFile) -> RowImage:
        """Decode an image once, to see that it is whole, and find its tokens."""
        checksum = files.checksum(file.content)
        try:
            # Neighbouring rows often ask about the same image.
            size = self._sizes.get(checksum) or files.decode(file.content).size
            tokens = self._tokens_for(*size)
        except BadRow as error:
            raise files.UnreadableFile(f"the image {file.name} {error}", file.path) from None
        if len(self._sizes) > _REMEMBERED_FILES:
            self._sizes.clear()
        self._sizes[checksum] = size
        digest = xxhash.xxh3_128_hexdigest((checksum + self.fingerprint).encode())
        stored = StoredImage(digest, checksum, file.name, str(file.path), file.stamp, *size, *tokens[1:])
        return RowImage(self.token, tokens.text, stored)

    def in_a_row(self, image: StoredImage) -> RowImage:
        """A stored image, ready to be rendered again."""
        return RowImage(self.token, self._tokens_for(image.width, image.height).text, image)

    def pixels(self, image: StoredImage) -> dict[str, "Tensor"]:
        """The vision tower's arguments for a stored image."""
        processed = self.process(files.load(image))
        placeholders = self.placeholders_in(processed)
        if (placeholders, processed.grid) != (image.placeholders, tuple(image.grid)):
            raise UserError(
                f"the processor gives the image {image.name} {placeholders:,} tokens, and the data was tokenized with "
                f"{image.placeholders:,}. All models of a run must make the same tokens of an image."
            )
        return processed.pixels
