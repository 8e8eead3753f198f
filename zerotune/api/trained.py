"""Load a run's export as transformers and peft would for anyone else."""

import json
from pathlib import Path

from peft import PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel

from zerotune.checkpoint.folder import read_run
from zerotune.checkpoint.stored import ADAPTER_CONFIG
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.loading.blueprint import own_class
from zerotune.settings import Settings


def load_export(run: Path, export: Path, arguments: Json) -> PreTrainedModel | PeftModel:
    """The class is the one that the run has trained. `arguments` go to its `from_pretrained`."""
    record = read_run(run)
    if record is None:
        raise UserError(f"{run} is not a run's output folder.")
    spec = Settings.recorded(record).model_spec
    trust = {"trust_remote_code": arguments.get("trust_remote_code", False)}
    is_adapter = (export / ADAPTER_CONFIG).exists()
    home: Json = {"pretrained_model_name_or_path": export}
    if is_adapter:
        base = json.loads((export / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        home = {"pretrained_model_name_or_path": base, "revision": spec.revision}
    config = AutoConfig.from_pretrained(**home, **trust)
    kind = AutoModelForSequenceClassification if spec.has_score_head else own_class(config)
    if not is_adapter:
        return kind.from_pretrained(**home, **arguments | trust)
    return PeftModel.from_pretrained(kind.from_pretrained(**home, **arguments | trust), export)
