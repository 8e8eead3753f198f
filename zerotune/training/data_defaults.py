"""The data options that follow from the model or from a recipe. Training and `preview` decide them alike."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from zerotune import console, ownership
from zerotune.checkpoint import folder
from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.pipeline import DOCUMENT_LENGTH
from zerotune.data.rows import ImagesFound
from zerotune.data.tokenizer import load_tokenizer
from zerotune.formats import Json
from zerotune.migration.records import trained_with_headings
from zerotune.options.resolved import ModelSpec
from zerotune.settings import Requested, Settings
from zerotune.settings.recipes.table import OBJECTIVE_DEFAULTS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def objective_defaults(requested: Requested, settings: Settings) -> Json:
    """TRL's defaults for a recipe's objective, as far as that is known."""
    if not settings.general.follow_trainer:
        return {}
    defaults = OBJECTIVE_DEFAULTS.get(str(settings.objective_name), {})
    return {name: value for name, value in defaults.items() if name not in requested.values}


def _format_of_source(spec: ModelSpec) -> bool | None:
    """The --apply_chat_template that repeats the format of the run whose result this model is."""
    from transformers.utils import cached_file

    name = spec.stored_lora or spec.name
    revision = spec.pinned(name) if spec.stored_lora else spec.revision
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Most models are no run's result.
        origin = json.loads(Path(cached_file(name, ownership.ORIGIN, revision=revision) or "").read_bytes())
        if origin.get("apply_chat_template"):
            return True
        run = folder.read_run(Path(name).parent) if Path(name).is_dir() else None
        if run and run.get("templates_strings"):
            return True
        if run and trained_with_headings(run):
            return False
    return None


def _announce_scaling(spec: ModelSpec, context_length: int) -> None:
    """Say what --rope_scaling has made of the model's context, and what it has taken the place of."""
    from zerotune.model.loading.load import load_config, positions
    from zerotune.model.lora.stored_adapter import with_base_model
    from zerotune.model.rope.config import in_words

    spec = with_base_model(spec)
    own = load_config(replace(spec, rope_scaling=None))
    console.say(
        f"Context: {context_length:,} tokens with {in_words(load_config(spec))}. "
        f"The model's own is {positions(own):,} tokens with {in_words(own)}"
    )


def data_defaults(requested: Requested, settings: Settings, context_length: int | None) -> Json:
    """The values of the data options that the request leaves open."""
    derived = objective_defaults(requested, settings)
    data = settings.data
    if context_length and settings.model.rope_scaling:
        _announce_scaling(settings.model_spec, context_length)
    if data.max_length is None:
        derived["max_length"] = context_length
        derived["document_length"] = data.document_length or DOCUMENT_LENGTH
    if "apply_chat_template" not in requested.values and data.system_prompt is None:
        inherited = _format_of_source(settings.model_spec)
        if inherited is not None:
            console.say(f"Format: --apply_chat_template {json.dumps(inherited)}, as in the run that made this model")
            derived["apply_chat_template"] = inherited
    return derived


def new_corpus(settings: Settings, tokenizer: "PreTrainedTokenizerBase") -> Corpus:
    """The corpus of a new run. If its data has images, its spec has a model that reads them, and its own tokenizer."""
    notices: list[str] = []
    try:
        with console.collecting_notices() as notices:
            return load_corpus(settings.data_spec, tokenizer)
    except ImagesFound:
        notices = []  # The second reading gives them again.
        seeing = replace(settings, loading=settings.loading._replace(reads_images=True))
    finally:
        for notice in notices:
            console.notice(notice)
    return load_corpus(seeing.data_spec, load_tokenizer(seeing.model_spec))
