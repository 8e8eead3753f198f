"""An export's model card: the data, the settings and the results."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import ModelCardData

from zerotune import console, disk
from zerotune.checkpoint.identity import TRAINING_DATA
from zerotune.checkpoint.stored import DESCRIPTION, Checkpoint
from zerotune.data.read.sources import DataSource
from zerotune.formats import Json
from zerotune.model.loading.classifier import ADAPTER_HEAD
from zerotune.model.rope.stored import ADAPTER_FILE
from zerotune.objectives.base import Objective
from zerotune.options.fields import OnResume
from zerotune.settings import Settings, schema

NAME = "README.md"
_ALWAYS_LISTED = ("batch_size", "learning_rate", "lr_scheduler", "warmup", "optimizer", "max_length", "seed")
_SHOWN_ELSEWHERE = ("model_name", "dataset_name", "eval_dataset", "objective", "classes")
_LONGEST_VALUE = 200
_SEEING = "image-text-to-text"
_LOADING_SCALED = """\
It was trained with other rotary embeddings than its base model has. zerotune reads them from `{file}`, but
peft and inference servers do not, and give wrong outputs without them. `zerotune export --merge` writes a model that
has them in its config. To load the adapter itself from its folder:

```python
import json
from pathlib import Path

from peft import PeftModel
from transformers import AutoConfig, {auto_class}

config = AutoConfig.from_pretrained(BASE{labels})
config.get_text_config().update(json.loads(Path(ADAPTER, "{file}").read_text()))
model = PeftModel.from_pretrained({auto_class}.from_pretrained(BASE, config=config), ADAPTER)
```"""
_CLASSIFYING = """\
```python
from transformers import pipeline

classify = pipeline("text-classification", MODEL)
classify(["A text.", "Another."], batch_size=2, truncation=True)
```"""
_CLASSIFYING_WITH_ADAPTER = f"""\
peft's config has no place for the classes, so they are in `{ADAPTER_HEAD}`. `zerotune export --merge` writes a model
that has them in its config. To load the adapter itself from its folder:

```python
import json
from pathlib import Path

from transformers import AutoModelForSequenceClassification, pipeline

head = json.loads(Path(ADAPTER, "{ADAPTER_HEAD}").read_text())
head["id2label"] = {{index: name for name, index in head["label2id"].items()}}
model = AutoModelForSequenceClassification.from_pretrained(ADAPTER, **head)
classify = pipeline("text-classification", model, tokenizer=ADAPTER)
classify(["A text.", "Another."], batch_size=2, truncation=True)
```"""


def _hub_id(name: str) -> str | None:
    """The name if it is the id of a repository on the Hub, and None if it is a path."""
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    has_file_suffix = re.search(r"\.[a-z]{2,}$", name)
    if looks_like_id and not has_file_suffix and not disk.user_path(name).exists():
        return name
    return None


def _without_folders(name: str) -> str:
    """A card may be published, and a path would tell of the user's machine."""
    location, separator, settings = name.partition("::")
    public_location = _hub_id(location) or Path(location).name
    public_settings = re.sub(r"[^=,]*/", "", settings)
    return public_location + separator + public_settings


def _for_the_public(value: object) -> object:
    """An option's value without the folders of any path in it."""
    if isinstance(value, list):
        return list(map(_for_the_public, value))
    # A template, a tag such as </s> or JSON may have a slash too, and is no path.
    if isinstance(value, str) and "/" in value and "{" not in value and not value.startswith(("<", "[")):
        return _without_folders(value)
    return value


def _code(value: object) -> str:
    """A Markdown code span, in which no text of the user's can act as markup, even inside a table."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = console.printable(" ".join(text.split())).replace("`", "'").replace("|", r"\|")
    if not text:
        return ""
    if len(text) > _LONGEST_VALUE:
        text = text[:_LONGEST_VALUE] + "..."
    return f"`{text}`"


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    divider = ("---",) * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, divider, *rows))


def _settings(settings: Settings) -> str:
    """The options that affect the result, if they differ from their defaults."""
    options = settings.as_json()
    defaults = Settings.of({}).as_json()
    affecting_result = [rule for rule in OnResume if rule not in (OnResume.FREE, OnResume.PER_START)]
    rows = []
    for name in schema.names_with(*affecting_result):
        if name in _ALWAYS_LISTED or (options[name] != defaults[name] and name not in _SHOWN_ELSEWHERE):
            rows.append((name, _code(_for_the_public(options[name]))))
    return _table(("Option", "Value"), rows)


def _metric_cell(value: float) -> str:
    return console.metric(value).replace("nan", "")


def _results(lines: list[Json], step: int) -> str:
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    for line in lines:
        for name, value in line.items():
            if value is None or not (name == "loss" or name.startswith("eval_")):
                continue
            first.setdefault(name, value)
            if name == "loss" or line["step"] == step:
                last[name] = value
            else:  # An earlier evaluation says nothing of the exported weights, so the cell stays empty.
                last[name] = float("nan")
    rows = [(_code(name), _metric_cell(first[name]), _metric_cell(last[name])) for name in first]
    return _table(("Metric", "At the start", f"At step {step:,}"), rows)


def _pipeline_tag(settings: Settings, objective: Objective) -> str:
    if objective.needs.has_score_head:
        return "text-classification"
    return _SEEING if settings.loading.reads_images else "text-generation"


def _metadata(settings: Settings, objective: Objective, is_adapter: bool) -> ModelCardData:
    """The card's YAML header, by which the Hub links a model to its base model and its datasets."""
    hub_datasets = []
    for source in settings.data.dataset_name:
        if name := _hub_id(DataSource.parse(source).location):
            hub_datasets.append(name)
    tags = ["zerotune", objective.name]
    if settings.adapters.uses_lora:
        tags.append("lora")
    return ModelCardData(
        base_model=None if settings.model.random_init else _hub_id(settings.model_spec.name),
        datasets=hub_datasets or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=_pipeline_tag(settings, objective),
        tags=tags,
    )


def _context_section(checkpoint: Checkpoint, objective: Objective, is_adapter: bool) -> tuple[str, ...]:
    """How to load an adapter that was trained with RoPE scaling. A whole model has that in its config."""
    description = checkpoint.path / DESCRIPTION
    if not is_adapter or not (description / ADAPTER_FILE).exists():
        return ()
    auto_class = "AutoModelForCausalLM"
    labels = ""
    if objective.needs.has_score_head:
        auto_class = "AutoModelForSequenceClassification"
        labels = f", num_labels={len(objective.needs.classes) or 1}"
    elif "vision_config" in json.loads((description / "config.json").read_bytes()):
        auto_class = "AutoModelForImageTextToText"
    return "## Context length", _LOADING_SCALED.format(file=ADAPTER_FILE, auto_class=auto_class, labels=labels)


def _classes_section(classes: Sequence[str], is_adapter: bool) -> tuple[str, ...]:
    """A classifier's classes, and how to run it."""
    if not classes:
        return ()
    rows = [(str(index), _code(name)) for index, name in enumerate(classes)]
    usage = _CLASSIFYING_WITH_ADAPTER if is_adapter else _CLASSIFYING
    return "## Classes", _table(("Output", "Class"), rows), "## Usage", usage


def model_card(checkpoint: Checkpoint, is_adapter: bool) -> bytes:
    """The README.md of an export of this checkpoint."""
    state = checkpoint.state()
    settings = Settings.recorded(state)
    base = settings.model_spec.name
    objective = settings.make_objective()
    metadata = _metadata(settings, objective, is_adapter)
    sources = [f"- {_code(_without_folders(name))}" for name in settings.data.dataset_name]
    sources += [f"- {_code(_without_folders(name))}, for evaluation" for name in settings.data.eval_dataset]
    examples = str(state["identity"][TRAINING_DATA]).partition(" with")[0]
    extent = f"which is epoch {state['epoch']:.3g} over {examples}"
    if settings.data.streaming:
        extent = f"with {settings.general.batch_size:,} streamed examples per step"
    metrics = [json.loads(line) for line in checkpoint.metrics().splitlines()]
    if is_adapter:
        kind = "A LoRA adapter for"
    elif settings.model.random_init:
        kind = "A model with the architecture of"
    else:
        kind = "A fine-tune of"
    sections = (
        f"---\n{metadata.to_yaml()}\n---",
        f"# {kind} {_code(_without_folders(base))}",
        f"It was trained with zerotune, with the objective {_code(objective.name)}, up to step {state['step']:,}, "
        f"{extent}.",
        *_classes_section(objective.needs.classes, is_adapter),
        *_context_section(checkpoint, objective, is_adapter),
        "## Data",
        "\n".join(sources),
        "## Settings",
        _settings(settings),
        "## Results",
        _results(metrics, state["step"]),
        "The metric `loss` is that of one training step.",
    )
    return ("\n\n".join(sections) + "\n").encode(errors="replace")


def merge_card(base: str, adapter: str, reads_images: bool, classes: Sequence[str]) -> bytes:
    """The README.md of a merge of an adapter's folder, which does not say how it was trained."""
    metadata = ModelCardData(base_model=_hub_id(base), library_name="transformers", tags=["zerotune", "lora"])
    if reads_images:
        metadata.pipeline_tag = _SEEING
    if classes:
        metadata.pipeline_tag = "text-classification"
    sections = (
        f"---\n{metadata.to_yaml()}\n---",
        f"# A fine-tune of {_code(_without_folders(base))}",
        f"zerotune has merged the LoRA adapter {_code(adapter)} into it.",
        *_classes_section(classes, is_adapter=False),
    )
    return ("\n\n".join(sections) + "\n").encode(errors="replace")
