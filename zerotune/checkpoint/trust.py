"""A run's folder may come from anyone, so only the present command can allow the code in it to run."""

import json
from pathlib import Path

from zerotune import disk, plugins
from zerotune.errors import UserError
from zerotune.formats import Json

_ADVICE = "If you trust it, pass --trust_remote_code."
_FILES_THAT_NAME_CODE = ("config.json", "tokenizer_config.json")


def check_model_code(folder: Path, recorded: Json, is_trusted: bool) -> None:
    """Refuse a model that was trained with code of its own. transformers might put a built-in class in its place."""
    if is_trusted or not recorded.get("trust_remote_code"):
        return
    for name in _FILES_THAT_NAME_CODE:
        file = folder / name
        if file.exists() and "auto_map" in json.loads(file.read_bytes()):
            raise UserError(f"{folder} comes with its own Python code. {_ADVICE}")


def _python_files(name: str, value: object) -> list[str]:
    """The Python files that an option's value names."""
    words = value if isinstance(value, list | tuple) else [value]
    files = []
    for word in words:
        if isinstance(word, str):
            files.extend(plugins.files_named_in(word))
            if name in ("reward_funcs", "tools", "environment"):
                files.extend(plugins.paths_of_module(word))
    return files


def check_plugins(run: Path, recorded: Json) -> None:
    """Refuse recorded options that name a Python file in the run's folder, such as a preprocessor or a reward."""
    for name, value in recorded.items():
        for file in _python_files(name, value):
            path = disk.user_path(file)
            # The parent counts too, because the file may be a link that lies in the folder and points out of it.
            if path.resolve().is_relative_to(run.resolve()) or path.parent.resolve().is_relative_to(run.resolve()):
                raise UserError(f"the --{name} of {run} runs {file}, which comes with that folder. {_ADVICE}")
