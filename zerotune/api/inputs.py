"""Turn a call's keywords into the options that the command line would have."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerotune import console, function_digests, objects, plugins
from zerotune.data.read import memory
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.hooks.base import Hook

_ALIASES = {
    "model": "model_name",
    "tokenizer": "tokenizer_name",
    "processing_class": "tokenizer_name",
    "dataset": "dataset_name",
    "train_dataset": "dataset_name",
    "environment_factory": "environment",
}
_DATA = {"dataset_name": "dataset", "eval_dataset": "eval_dataset", "sample_prompts": "sample_prompts"}
"""The options that take data, and what messages call an object that is passed for one."""
_FUNCTIONS = ("reward_funcs", "tools", "environment", "preprocessor", "loss", "scorer")
_EVENT_PREFIXES = ("before_", "after_")
_OF_TRAINERS = {
    "args": "Pass its fields as keywords, such as learning_rate=1e-5",
    "peft_config": "Pass lora_r and LoRA's other options, or a model from peft.get_peft_model",
    "callbacks": "Pass hooks, each a zerotune.Hook",
    "formatting_func": "Pass a preprocessor, which makes a row of a known format",
    "data_collator": "Leave it out, because zerotune packs the batches itself",
    "compute_metrics": "Pass hooks, or a scorer to zerotune.evaluate",
    "optimizers": "Pass optimizer and lr_scheduler, by their names",
}


def is_a_name(value: object) -> bool:
    """Whether it is what a flag could hold for a file or a hub id."""
    return isinstance(value, str | os.PathLike)


def kind_of(value: object) -> str:
    """An object in a message. Its `repr` could fill a screen."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return f"an object of type {type(value).__name__}"


def under_own_names(keywords: Mapping[str, object]) -> Json:
    """The keywords by the names of their options. None counts as not given, unless it is a recipe's value."""
    values: Json = {}
    given_as: dict[str, str] = {}
    for keyword, value in keywords.items():
        name = _ALIASES.get(keyword, keyword)
        if value is None and (keyword in _ALIASES or keyword in _OF_TRAINERS):
            continue
        if keyword in _OF_TRAINERS:
            raise UserError(f"{keyword} is an argument of transformers' and TRL's trainers. {_OF_TRAINERS[keyword]}.")
        if values.get(name) is not None:
            raise UserError(f"{given_as[name]} and {keyword} are the same option. Pass one of them.")
        values[name] = value
        given_as[name] = keyword
    return values


def _mention_unknown_events(hook: Hook) -> None:
    events = [name for name in vars(Hook) if name.startswith(_EVENT_PREFIXES)]
    for name in dir(type(hook)):
        if name.startswith((*_EVENT_PREFIXES, "on_")) and name not in events:
            console.notice(f"{type(hook).__name__}.{name} is never called. A hook's events are {', '.join(events)}")


def checked_hooks(hooks: object) -> list[Hook]:
    """One hook, or several."""
    listed: list[Any] = list(hooks) if isinstance(hooks, Iterable) else [hooks]
    for hook in listed:
        if not isinstance(hook, Hook):
            raise UserError(
                f"hooks has {kind_of(hook)}. Pass an instance of a subclass of zerotune.Hook, with methods such as "
                "after_step(report) and after_evaluation(step, metrics)."
            )
        _mention_unknown_events(hook)
    return listed


def check_ranks(ranks: object) -> None:
    """Refuse anything but a number of processes."""
    if type(ranks) is not int or ranks < 1:
        raise UserError("ranks is the number of processes, one for each GPU: a whole number from 1 on.")


def _is_a_model(value: object) -> bool:
    return hasattr(value, "state_dict")


def _several_sources(value: object) -> list[tuple[str, object]] | None:
    """Each source with its own name, if it has one. None if the value is a single source, such as a list of rows."""
    import datasets

    if isinstance(value, Mapping) and not memory.is_rows(value):
        kinds = datasets.Dataset | datasets.IterableDataset
        are_sources = all(is_a_name(item) or isinstance(item, kinds) for item in value.values())
        return [(str(name), item) for name, item in value.items()] if are_sources else None
    if isinstance(value, list | tuple):
        # A Dataset and a DataFrame have a shape.
        are_sources = all(is_a_name(item) or hasattr(item, "shape") or memory.is_iterable(item) for item in value)
        return [("", item) for item in value] if are_sources else None
    return None


@dataclass
class Inputs:
    """A call's data and functions, by the names that its options have for them."""

    data: dict[str, object] = field(default_factory=dict)
    functions: dict[str, tuple[Any, bool]] = field(default_factory=dict)
    """Each with whether it shapes the tokens."""

    def _unused_name(self, wanted: str) -> str:
        name = objects.PREFIX + re.sub(r"\W+", "_", wanted).strip("_")
        numbered = name
        count = 1
        while numbered in self.data or numbered in self.functions:
            count += 1
            numbered = f"{name}_{count}"
        return numbered

    def _source(self, keyword: str, own_name: str, source: object) -> object:
        if is_a_name(source):
            return source
        if not memory.is_rows(source):
            raise UserError(
                f"{keyword} is {kind_of(source)}. Pass a file, a folder, a hub id, a datasets.Dataset or "
                "IterableDataset, a DataFrame or a list of dicts."
            )
        name = self._unused_name(own_name or keyword)
        self.data[name] = source
        return name

    def _sources(self, keyword: str, value: object) -> object:
        sources = None if is_a_name(value) else _several_sources(value)
        if sources is None:
            return self._source(keyword, "", value)
        if not sources and keyword == "dataset":
            raise UserError("dataset is empty.")
        return [self._source(keyword, name, source) for name, source in sources]

    def _function(self, option: str, code: object) -> object:
        if is_a_name(code):
            return code
        if _is_a_model(code):
            raise UserError(f"{option} has a model, where a function is expected. A reward model is reward_model.")
        is_choice = option == "environment" and isinstance(code, dict)
        if not (callable(code) or is_choice):
            expected = "a class, or a function that makes an instance" if option == "environment" else "a function"
            raise UserError(f"{option} has {kind_of(code)}. Pass {expected}, or name one as FILE.py:NAME.")
        name = self._unused_name(getattr(code, "__name__", None) or function_digests.definition_of(code).__name__)
        self.functions[name] = (code, option == "preprocessor")
        return name

    def named(self, values: Json) -> Json:
        """The values, with a name in place of each data set and function."""
        named = dict(values)
        for option, value in values.items():
            if value is None:
                continue
            if option in _DATA:
                named[option] = self._sources(_DATA[option], value)
            elif option in _FUNCTIONS and isinstance(value, list | tuple):
                named[option] = [self._function(option, code) for code in value]
            elif option in _FUNCTIONS:
                named[option] = self._function(option, value)
        sources = named.get("dataset_name")
        names = sources if isinstance(sources, list) else [sources]
        if values.get("streaming") is None and any(memory.is_iterable(self.data.get(str(name))) for name in names):
            named["streaming"] = True  # It may have no end.
        return named

    def by_name(self) -> dict[str, object]:
        """For `objects.available`."""
        return self.data | {name: plugins.of_object(*entry) for name, entry in self.functions.items()}
