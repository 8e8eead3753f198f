"""A conversation with one model in one process, rendered and stopped as in training."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from zerotune import console
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.counts import remark_in_words
from zerotune.data.encode import Encoder
from zerotune.data.images.processor import ImageProcessor, why_blind
from zerotune.data.images.record import ImageSpan
from zerotune.data.needs import Sampling
from zerotune.data.tokenizer import check_stop_tokens, has_own_template, load_tokenizer, model_stop_tokens
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.chat_images import ChatImages, read_image
from zerotune.inference.decoding import Decoder, check_prompts
from zerotune.inference.decoding_check import choose_batching
from zerotune.model.loading.images import image_reader
from zerotune.model.loading.load import load_config, load_model, positions
from zerotune.model.lora import stored_adapter
from zerotune.model.source import base_weights
from zerotune.model.source.download import download_weights, weight_files
from zerotune.model.transforms.order import make_runnable
from zerotune.model.vision.reader import ImageReader
from zerotune.options.resolved import ModelSpec
from zerotune.options.sections import Data
from zerotune.preprocess.fields import BadRow, Message
from zerotune.preprocess.shapes import ParsedRow

_ONLY_AN_IMAGE = {"role": "user", "content": [{"type": "image"}]}


class _Streamer(TextStreamer):
    """Passes on the answer's text as it is generated, with any control tokens but without the stop token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[int], show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, clean_up_tokenization_spaces=False)
        self.stops = stops
        self.show = show

    def add(self, token: int) -> None:
        if token not in self.stops:
            self.put(torch.tensor([token]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)


def _default_temperature(config: GenerationConfig) -> float:
    if not config.do_sample:
        return 0
    if config.temperature is None:
        return 1.0
    return config.temperature


def _sampling(config: GenerationConfig, max_new_tokens: int, temperature: float | None) -> Sampling:
    if temperature is None:
        temperature = _default_temperature(config)
    return Sampling(1, max_new_tokens, temperature, config.top_p or 1.0, config.top_k or 0)


def _device_and_dtype(config: PreTrainedConfig) -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda"), config.dtype or torch.float32
    return torch.device("cpu"), torch.float32


def _with_images(spec: ModelSpec) -> ModelSpec:
    """Its chat template is the processor's."""
    return replace(spec, loading=spec.loading._replace(reads_images=True))


def _load(config: PreTrainedConfig, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    device, dtype = _device_and_dtype(config)
    download_weights(spec)
    if spec.stored_lora:
        digest = base_weights.digest([base_weights.hash_share(weight_files(spec.name, spec.revision))])
        base_weights.check_adapter(spec.stored_lora, spec.name, digest)
    model, _ = load_model(config, spec, tokenizer, device, dtype, {"zero_optimization": {"stage": 0}})
    make_runnable(model)
    return model.eval()


class ChatModel:
    """A loaded model, with its chat template and its stop tokens."""

    def __init__(self, spec: ModelSpec, options: Data, max_new_tokens: int, temperature: float | None) -> None:
        """Without a `temperature`, the model's generation config gives it. That always gives top-k and top-p."""
        spec = stored_adapter.with_base_model(replace(spec, flag="the model"))
        config = load_config(spec)
        tokenizer = load_tokenizer(spec)
        if not has_own_template(tokenizer) and not why_blind(spec):  # Only its processor may have one.
            tokenizer = load_tokenizer(_with_images(spec))
        if spec.chat_template and not spec.stored_lora:  # The template may have brought new tokens.
            spec = replace(spec, vocabulary=len(tokenizer))
        if not has_own_template(tokenizer):
            console.notice("the model has no chat template of its own, so zerotune's plain one is used")
        check_stop_tokens(options.stop_tokens, tokenizer)
        self.rules = ChatRules(
            kwargs=options.chat_template_kwargs,
            stop_tokens=options.stop_tokens,
            model_stop_tokens=model_stop_tokens(spec, tokenizer),
        )
        self._use(Encoder(tokenizer, self.rules))
        for remark in self.encoder.chat.template.remarks_on_variables({}):
            console.notice(remark_in_words(remark, "this conversation"))
        self.spec = spec
        self.config = config
        self.images = ChatImages()
        self.reader: ImageReader | None = None
        """The vision tower is loaded for the first image."""
        self.model = _load(config, spec, tokenizer)
        self.max_new_tokens = max_new_tokens
        self.batching = choose_batching(self.model, has_one_row=True)
        self.sampling = _sampling(self.model.generation_config, max_new_tokens, temperature)

    def _use(self, encoder: Encoder) -> None:
        self.stops: list[int] = encoder.tokenizer.convert_tokens_to_ids(list(encoder.chat.stop_tokens))
        self.parser = ResponseParser(encoder.chat, self.stops)
        self.tokenizer = encoder.tokenizer
        self.encoder = encoder

    def _loaded_reader(self) -> ImageReader:
        """From now on, the chat template is the processor's, as in a run on images."""
        if self.reader:
            return self.reader
        if reason := why_blind(self.spec):
            raise BadRow(reason)
        spec = _with_images(self.spec)
        encoder = Encoder(load_tokenizer(spec), self.rules)
        encoder.images = ImageProcessor(spec, encoder.tokenizer)
        if encoder.images.token not in encoder.chat.template.probe([_ONLY_AN_IMAGE], generation=True):
            raise BadRow("the chat template has no place for one. Name another with --chat_template")
        reader = image_reader(self.model, self.config, spec, encoder.images, *_device_and_dtype(self.config))
        self._use(encoder)
        self.sampling = self.sampling._replace(banned=reader.placeholder)
        self.reader = reader
        return reader

    def attach(self, path: str) -> None:
        """Add an image to the next message."""
        try:
            file = read_image(path)
            image = self.images.attach(file, self._loaded_reader().processor).stored
        except (BadRow, UserError) as error:
            raise UserError(f"no image was attached: {str(error).rstrip('.')}.") from None
        size = f"{image.width} x {image.height} pixels, {console.counted(image.placeholders, 'token')}"
        print(console.printable(f"[image] {image.name} ({size}) goes with the next message"), file=sys.stderr)

    def row_of(self, turns: list[Message]) -> ParsedRow:
        """The conversation, with the images that its marks may stand for."""
        return ParsedRow("single", turns, [], [], images=self.images.by_mark)

    def images_in(self, prompt: list[int], row: ParsedRow) -> tuple[ImageSpan, ...]:
        """Where the conversation's images lie in its tokens."""
        try:
            return self.encoder.prompt_images(row, prompt)
        except ValueError:
            assert self.encoder.images is not None
            token = self.encoder.images.placeholder_token
            raise BadRow(f"a text of the conversation holds {token}, which stands for an image") from None

    def close(self) -> None:
        """Free what its images have taken."""
        if self.images.pending:
            console.notice("no message has followed the last image, so it was not sent")
        self.images.close()
        if self.reader:
            self.reader.close()

    def generate(self, prompt: list[int], show: Callable[[str], None], images: tuple[ImageSpan, ...] = ()) -> list[int]:
        """Sample a turn, and pass its text to `show` piece by piece. It is empty if the prompt leaves no room."""
        limit = positions(self.model.config) or len(prompt) + self.max_new_tokens
        room = min(self.max_new_tokens, limit - len(prompt))
        if room < 1:
            console.notice(f"the conversation is longer than the model's {limit} positions. Start anew with /clear")
            return []
        streamer = _Streamer(self.tokenizer, self.stops, show)
        check_prompts(self.model, [prompt])
        stops = StopRule(self.stops)
        reader = self.reader if images else None
        decoder = Decoder(
            self.model, self.sampling, stops, batching=self.batching, on_token=streamer.add, images=reader
        )
        generated = decoder([TurnRequest(prompt, secrets.randbits(64), room, images)])[0].ids
        streamer.end()
        return generated

    def mention_truncation(self, generated: list[int]) -> None:
        """Give a notice if the turn has no stop token."""
        if generated[-1] not in self.stops:
            console.notice(f"the answer had no stop token within {len(generated)} tokens (see --max_new_tokens)")


class ChatSession:
    """A conversation without tools."""

    def __init__(self, model: ChatModel, system: str | None) -> None:
        self.model = model
        self.opening: list[Message] = []
        if system:
            self.opening.append({"role": "system", "content": system})
        self.clear()

    def clear(self) -> None:
        """Forget the conversation, apart from the system message."""
        self.turns = list(self.opening)

    def answer(self, message: str, show: Callable[[str], None]) -> None:
        """Generate the answer to the user's message, and pass its text to `show` piece by piece, with a line break."""
        turns = [*self.turns, {"role": "user", "content": self.model.images.take() + message}]
        row = self.model.row_of(turns)
        try:
            prompt = self.model.encoder.prompt_ids(row)
            images = self.model.images_in(prompt, row)
        except BadRow as error:
            if not row.images:
                raise UserError(f"{error}.") from None
            console.notice(f"the message and its images were not sent: {error}")
            return
        generated = self.model.generate(prompt, show, images)
        show("\n")
        if generated:
            self.model.mention_truncation(generated)
            self.turns = [*turns, self.model.parser.parse(prompt, generated)]
