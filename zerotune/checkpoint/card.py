"""An export's model card: the data, the settings and the results."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import ModelCardData

from zerotune import console, disk
from zerotune.checkpoint.identity import TRAINING_DATA
from zerotune.checkpoint.stored import Checkpoint
from zerotune.data.read.sources import DataSource
from zerotune.formats import Json
from zerotune.options.fields import OnResume
from zerotune.settings import Settings, schema

NAME = "README.md"
_ALWAYS_LISTED = ("batch_size", "learning_rate", "lr_scheduler", "warmup", "optimizer", "max_length", "seed")
_TOLD_ELSEWHERE = ("model_name", "dataset_name", "eval_dataset", "objective")
_LONGEST_VALUE = 200


def _hub_id(name: str) -> str | None:
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not re.search(r"\.[a-z]{2,}$", name)
    return name if is_id and not disk.user_path(name).exists() else None


def _without_folders(name: str) -> str:
    """A card may be published, and a path would tell of the user's machine."""
    location, separator, settings = name.partition("::")
    return (_hub_id(location) or Path(location).name) + separator + re.sub(r"[^=,]*/", "", settings)


def _for_the_public(value: object) -> object:
    """An option's value without the folders of any path in it."""
    if isinstance(value, list):
        return list(map(_for_the_public, value))
    is_file = isinstance(value, str) and "{" not in value and "/" in value and not value.startswith(("<", "["))
    return _without_folders(str(value)) if is_file else value


def _code(value: object) -> str:
    """A Markdown code span, in which no text of the user's can act as markup, even inside a table."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = console.printable(" ".join(text.split())).replace("`", "'").replace("|", r"\|")
    return f"`{text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}`" if text else ""


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def _settings(settings: Settings) -> str:
    """The options that affect the result, if they differ from their defaults."""
    options, defaults, rows = settings.as_json(), Settings.of({}).as_json(), []
    for name in schema.names_with(*(rule for rule in OnResume if rule not in (OnResume.FREE, OnResume.PER_START))):
        if name in _ALWAYS_LISTED or (options[name] != defaults[name] and name not in _TOLD_ELSEWHERE):
            rows.append((name, _code(_for_the_public(options[name]))))
    return _table(("Option", "Value"), rows)


def _results(lines: list[Json], step: int) -> str:
    first, last = dict[str, float](), dict[str, float]()
    for line in lines:
        for name, value in line.items():
            if value is not None and (name == "loss" or name.startswith("eval_")):
                first.setdefault(name, value)
                last[name] = value if name == "loss" or line["step"] == step else float("nan")
    rows = [(_code(name), *(console.metric(side[name]).replace("nan", "") for side in (first, last))) for name in first]
    return _table(("Metric", "At the start", f"At step {step:,}"), rows)


def model_card(checkpoint: Checkpoint, is_adapter: bool) -> bytes:
    """The README.md of an export of this checkpoint."""
    state = checkpoint.state()
    settings = Settings.recorded(state)
    base, data, objective = settings.model_spec.name, settings.data, settings.make_objective()
    hub_data = [name for source in data.dataset_name if (name := _hub_id(DataSource.parse(source).location))]
    metadata = ModelCardData(
        base_model=None if settings.model.random_init else _hub_id(base),
        datasets=hub_data or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if objective.needs.has_score_head else "text-generation",
        tags=["zerotune", objective.name, *["lora"] * settings.adapters.uses_lora],
    )
    sources = [f"- {_code(_without_folders(name))}" for name in data.dataset_name]
    sources += [f"- {_code(_without_folders(name))}, for evaluation" for name in data.eval_dataset]
    examples = str(state["identity"][TRAINING_DATA]).partition(" with")[0]
    kind = (
        "A LoRA adapter for"
        if is_adapter
        else "A model with the architecture of"
        if settings.model.random_init
        else "A fine-tune of"
    )
    sections = (
        f"---\n{metadata.to_yaml()}\n---",
        f"# {kind} {_code(_without_folders(base))}",
        f"It was trained with zerotune, with the objective {_code(objective.name)}, up to step {state['step']:,}, "
        f"which is epoch {state['epoch']:.3g} over {examples}.",
        "## Data",
        "\n".join(sources),
        "## Settings",
        _settings(settings),
        "## Results",
        _results([json.loads(line) for line in checkpoint.metrics().splitlines()], state["step"]),
        "The metric `loss` is that of one training step.",
    )
    return ("\n\n".join(sections) + "\n").encode(errors="replace")


def merge_card(base: str, adapter: str) -> bytes:
    """The README.md of a merge of an adapter's folder, which does not say how it was trained."""
    metadata = ModelCardData(base_model=_hub_id(base), library_name="transformers", tags=["zerotune", "lora"])
    sections = (
        f"---\n{metadata.to_yaml()}\n---",
        f"# A fine-tune of {_code(_without_folders(base))}",
        f"zerotune has merged the LoRA adapter {_code(adapter)} into it.",
    )
    return ("\n\n".join(sections) + "\n").encode(errors="replace")
