"""A run's folder or a checkpoint, where an option names a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder
from zerotune.checkpoint.stored import Checkpoint, checkpoints_in
from zerotune.errors import UserError, ZerotuneError
from zerotune.formats import Json
from zerotune.hooks.rewards import eval_result, is_judged_by_reward
from zerotune.settings import Settings

MODEL_OPTIONS = (
    "model_name",
    "load_lora_from",
    "tokenizer_name",
    "chat_template",
    "ref_model",
    "teacher_model",
    "reward_model",
)
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")


def _beside(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"export_of_{checkpoint.name}")


def _exported(checkpoint: Checkpoint, trust_remote_code: bool) -> Path:
    """An export beside the checkpoint. It stays, because an adapter that is trained on it needs it as its base."""
    from zerotune.checkpoint.export import ExportOptions, export, is_export_of

    destination = _beside(checkpoint.path)
    # Every rank gets here. The lock lets one of them export, and the others then find its result.
    with disk.writing(destination), FileLock(checkpoint.path.with_name(".export.lock")):
        if not is_export_of(destination, checkpoint):
            fault = checkpoint.fault()
            if fault:
                raise UserError(f"{checkpoint.path} is damaged: {fault}. Name another checkpoint.")
            ownership.move_aside(destination)
            export(checkpoint, destination, ExportOptions(trust_remote_code=trust_remote_code))
    return destination


def result_among(checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """Of a run's checkpoints, the best if the run keeps one, and otherwise the newest. It says which."""
    newest = checkpoints[-1]
    try:
        state = newest.state()
    except (OSError, ValueError, KeyError, TypeError, ZerotuneError):  # The caller reports a damaged checkpoint.
        return newest
    best = state.get("best")
    if not best or not state["options"]["keep_best"]:
        return newest
    for checkpoint in checkpoints:
        if checkpoint.step == best["step"]:
            is_reward = is_judged_by_reward(folder.read_metrics(checkpoint.path.parent))
            result = eval_result(best["eval_loss"], is_reward)
            message = f"The run's result is its best checkpoint, {checkpoint.path}, with {result}"
            if checkpoint is not newest:
                message += f". The last is {newest.path}"
            console.say(message)
            return checkpoint
    console.notice(f"the best checkpoint, step_{best['step']}, has been deleted, so the last is used")
    return newest


def named_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at this path, or the result of the run in this folder."""
    if Checkpoint(path).is_ours:
        return Checkpoint(path)
    checkpoints = checkpoints_in(path)
    if not checkpoints or _has_only_exported_best(path, checkpoints):
        return None
    return result_among(checkpoints)


def _has_only_exported_best(run: Path, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether the user has deleted the best checkpoint of a finished run, and has kept its export."""
    best = ownership.read_origin(run / ownership.BEST)
    if not best or not _is_finished(run, checkpoints):
        return False
    return all(checkpoint.step != best["step"] for checkpoint in checkpoints)


def _is_finished(run: Path, checkpoints: Sequence[Checkpoint]) -> bool:
    final = ownership.read_origin(run / ownership.FINAL)
    return final is not None and all(checkpoint.step <= final["step"] for checkpoint in checkpoints)


def exported_result(run: Path) -> Path:
    """The export that is a finished run's result. A best/ from before --keep_best was turned off is not."""
    record = folder.read_run(run)
    keeps_best = record is None or record["options"]["keep_best"]
    if keeps_best and ownership.read_origin(run / ownership.BEST):
        return run / ownership.BEST
    return run / ownership.FINAL


def model_in(name: str, trust_remote_code: bool) -> str:
    """The folder of a run's result, which is its best model if it kept one. Any other name is returned as it is."""
    path = Path(name)
    # An export outlives its checkpoint, so the name of one that has been rotated out may still stand for a model.
    if re.fullmatch(r"step_\d+", path.name) and not os.path.exists(name) and os.path.isdir(path.parent):
        if not _beside(path).is_dir():
            raise UserError(f"the checkpoint {name} does not exist. It may have been rotated out.")
        return str(_beside(path))
    if not os.path.isdir(name) or any((path / file).exists() for file in _CONFIGS):
        return name
    named = Checkpoint(path)
    checkpoints = [named] if named.is_ours else checkpoints_in(path)
    if _is_finished(path, checkpoints):
        result = exported_result(path)
    elif checkpoints:
        result = _exported(named if named.is_ours else result_among(checkpoints), trust_remote_code)
    elif folder.read_run(path):
        raise UserError(f"{path} has no checkpoint yet.")
    else:
        return name
    console.say(f"Model: {name} stands for {result}")
    return str(result)


def _recorded_result(name: str, recorded: object) -> str | None:
    """The export that the name stood for when the run began. The run that it names may have gone on since."""
    if not isinstance(recorded, str) or not os.path.isfile(os.path.join(recorded, ownership.ORIGIN)):
        return None
    if Path(recorded).parent != Path(name):
        return None
    return recorded


def named_results(settings: Settings, recorded: Json) -> Json:
    """The folder of a model for each option that names one. A run that is continued has `recorded` options."""
    folders = {}
    for option in MODEL_OPTIONS:
        name = settings.values[option]
        if isinstance(name, str):
            # An adapter that is named as the model is recorded under --load_lora_from.
            folders[option] = (
                _recorded_result(name, recorded.get(option))
                or _recorded_result(name, recorded.get("load_lora_from"))
                or model_in(name, settings.model.trust_remote_code)
            )
    return folders
