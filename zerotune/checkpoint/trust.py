"""A run's folder may come from anyone, so only the present command can allow the code in it to run."""

import json
from pathlib import Path

from zerotune import disk, plugins
from zerotune.errors import UserError
from zerotune.formats import Json

_ADVICE = "If you trust it, pass --trust_remote_code."
_NAME_CODE = ("config.json", "tokenizer_config.json")


def check_model_code(folder: Path, recorded: Json, is_trusted: bool) -> None:
    """Refuse a model that was trained with code of its own. transformers might put a built-in class in its place."""
    if is_trusted or not recorded.get("trust_remote_code"):
        return
    files = (folder / name for name in _NAME_CODE)
    if any("auto_map" in json.loads(file.read_bytes()) for file in files if file.exists()):
        raise UserError(f"{folder} comes with its own Python code. {_ADVICE}")


def check_plugins(run: Path, recorded: Json) -> None:
    """Refuse recorded options that name a Python file in the run's folder, such as a preprocessor or a reward."""
    for name, value in recorded.items():
        for word in value if isinstance(value, list | tuple) else [value]:
            for file in plugins.files_named_in(word) if isinstance(word, str) else ():
                path = disk.user_path(file)
                if any(form.is_relative_to(run.resolve()) for form in (path.resolve(), path.parent.resolve())):
                    raise UserError(f"the --{name} of {run} runs {file}, which comes with that folder. {_ADVICE}")
