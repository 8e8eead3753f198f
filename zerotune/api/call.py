"""One call of the Python API: its options as the command line would have them, and its objects."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zerotune import objects
from zerotune.api.inputs import Inputs, is_a_name, under_own_names
from zerotune.distributed.departure import leaving_no_rank
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.launchers import adopt_rank
from zerotune.settings import Settings, request
from zerotune.settings.flags import with_file

_MODELS = ("model_name", "ref_model", "teacher_model", "reward_model")


class ApiCall(NamedTuple):
    """The options, and the data and functions that some of them name."""

    values: Json
    inputs: Inputs
    targets: list[str]
    """The runs and models to evaluate."""


def _taken_objects(values: Json, options: Sequence[str]) -> Json:
    """Remove and return the values of these options that are no names."""
    found = [option for option in options if values.get(option) is not None and not is_a_name(values[option])]
    return {option: values.pop(option) for option in found}


@contextlib.contextmanager
def _with_models(
    values: Json, targets: Sequence[Any], keeps_copies: bool, ranks: int | None
) -> Iterator[tuple[Json, list[str]]]:
    """The values and the targets, with a name in place of each model and tokenizer."""
    values = dict(values)
    given = _taken_objects(values, _MODELS)
    tokenizer = _taken_objects(values, ["tokenizer_name"]).get("tokenizer_name")
    if not given and tokenizer is None and all(map(is_a_name, targets)):
        yield values, list(map(os.path.expanduser, targets))
        return
    from zerotune.api import models

    loaded = {option: models.checked_model(option, model) for option, model in given.items()}
    with contextlib.ExitStack() as stack:
        if keeps_copies:
            # This checks the other options too, before anything large is written.
            labels = {option: model.name_or_path or model.config.model_type for option, model in loaded.items()}
            home = request(values | labels, ranks).settings().output
            values["output_dir"] = home
        else:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = Settings.of({name: values.get(name) for name in ("model_revision", "trust_remote_code")}).model
        shelf = models.Shelf(home, model.model_revision, model.trust_remote_code)
        named = models.with_names(values, loaded, tokenizer, shelf)
        names = []
        in_memory = list(loaded.values())
        for target in targets:
            if is_a_name(target):
                names.append(os.path.expanduser(target))
            else:
                in_memory.append(models.checked_model("a target", target))
                names.append(shelf.model(in_memory[-1]))
        stack.enter_context(models.off_the_gpu(in_memory))
        try:
            yield named, names
        except UserError:
            shelf.delete_unused()
            raise


@contextlib.contextmanager
def call_of(
    keywords: Mapping[str, object],
    config: str | os.PathLike[str] | None,
    targets: Sequence[object] = (),
    keeps_copies: bool = False,
    ranks: int | None = None,
) -> Iterator[ApiCall]:
    """In this block, the options name all of the keywords' objects. The keywords override the YAML file `config`.

    A model that has to be saved goes to the output folder with `keeps_copies`, and otherwise to a temporary one.
    """
    adopt_rank()
    inputs = Inputs()
    values = with_file(os.fspath(config) if config else None, inputs.named(under_own_names(keywords)))
    with (
        leaving_no_rank(),
        objects.available(inputs.by_name()),
        _with_models(values, targets, keeps_copies, ranks) as (named, names),
    ):
        yield ApiCall(named, inputs, names)
