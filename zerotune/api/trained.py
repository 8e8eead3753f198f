"""Load a run's export as a plain model of transformers or peft."""

from dataclasses import replace
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForSequenceClassification, GenerationConfig, PreTrainedModel

from zerotune.checkpoint.folder import read_run
from zerotune.data.tokenizer import load_tokenizer, padding_id
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.loading.blueprint import own_class
from zerotune.model.loading.load import load_config, vocabulary_size
from zerotune.model.lora.stored_adapter import with_base_model
from zerotune.model.structure import vocabulary
from zerotune.options.resolved import ModelSpec
from zerotune.settings import Settings


def load_export(run: Path, export: Path, arguments: Json) -> PreTrainedModel | PeftModel:
    """The class is the one that the run has trained. `arguments` go to its `from_pretrained`."""
    record = read_run(run)
    if record is None:
        raise UserError(f"{run} is not a run's output folder.")
    trained = Settings.recorded(record).model_spec
    spec = ModelSpec(
        str(export), has_score_head=trained.has_score_head, classes=trained.classes, commits=trained.commits
    )
    spec = with_base_model(replace(spec, trust_remote_code=arguments.get("trust_remote_code", False)))
    config = load_config(spec)
    kind = AutoModelForSequenceClassification if spec.has_score_head else own_class(config)
    arguments = arguments | {"trust_remote_code": spec.trust_remote_code}
    if not spec.stored_lora:
        return kind.from_pretrained(export, **arguments)

    # peft's config has no place for an adapter's changes to the config or to the number of tokens.
    model = kind.from_pretrained(spec.name, revision=spec.revision, config=config, **arguments)
    vocabulary.resize(model, vocabulary_size(model, spec), only_ends=False)
    if spec.has_score_head:
        model.config.get_text_config().pad_token_id = padding_id(load_tokenizer(spec))
    if (export / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(export)
    return PeftModel.from_pretrained(model, export)
