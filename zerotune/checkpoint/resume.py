"""Find the checkpoint to go on from, and refuse one that belongs to another run."""

import os
from pathlib import Path
from typing import Any

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, stored
from zerotune.checkpoint.stored import Checkpoint
from zerotune.data.corpus import Corpus
from zerotune.engine.ranks import Ranks
from zerotune.errors import UserError
from zerotune.options import Settings, default_learning_rate, schema

Identity = dict[str, Any]

NAMES_THE_MODEL = ("model_name", "model_revision", "random_init", "load_lora_from")
# What a step's loss is. The models and the data count by content, so their files may move.
_FIXED = (
    *(name for name in schema.Objective.model_fields if not name.endswith("_model")),
    *("batch_size", "seed", "no_shuffle", "precision", "optimizer", "trainable", "router_loss_weight"),
    *("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit"),
)
# How the loss is descended. Changed by accident they are refused; with --resume_from the change is meant.
_TUNABLE = (
    "learning_rate",
    "lr_scheduler",
    "min_lr",
    "warmup",
    "weight_decay",
    "adam_betas",
    "adam_eps",
    "max_grad_norm",
)
_JSON_OPTIMIZER, _JSON_SCHEDULER = "the DeepSpeed JSON's optimizer.params", "the DeepSpeed JSON's scheduler"
_TUNABLE_KEYS = (*(f"--{name}" for name in _TUNABLE), _JSON_OPTIMIZER, _JSON_SCHEDULER)
TRAINING_DATA = "training data"
# Shown beside a difference in content, as its likely cause.
_CAUSES = {
    TRAINING_DATA: (*schema.Data.model_fields, "tokenizer_name", "special_tokens", "model_name"),
    "model": NAMES_THE_MODEL,
    "model config": NAMES_THE_MODEL,
    "reference model": ("ref_model",),
    "reward model": ("reward_model",),
}


def data_identity(corpus: Corpus) -> str:
    return f"{len(corpus.train):,} examples with digest {corpus.digest(corpus.train)}"


def _from_json(settings: Settings) -> Identity:
    """What the DeepSpeed JSON sets beyond the options. The length of the schedule may change, as --max_steps may."""
    optimizer, scheduler = settings.deepspeed.optimizer, settings.deepspeed.scheduler
    params = optimizer[1] if optimizer else {}
    schedule = scheduler and {"type": scheduler[0]} | {k: v for k, v in scheduler[1].items() if k != "total_num_steps"}
    return {
        _JSON_OPTIMIZER: params,
        _JSON_SCHEDULER: schedule,
        # Turning on one such as momentum or amsgrad changes which state the optimizer has, so it is never tunable.
        "the optimizer.params that are turned on": sorted(name for name, value in params.items() if value),
    }


def identity(settings: Settings, corpus: Corpus, loss_digest: str | None) -> Identity:
    """What is known before the weights load. The models' fingerprints are added as they become known."""
    options = settings.options.model_dump(mode="json")
    values = {f"--{name}": options[name] for name in (*_FIXED, *_TUNABLE)}
    values |= {"--loss": loss_digest} if loss_digest else {}
    values |= {"--optimizer": settings.deepspeed.optimizer[0].lower()} if settings.deepspeed.optimizer else {}
    values |= {f"has {name}": bool(options[name]) for name in ("ref_model", "reward_model")}
    return values | _from_json(settings) | {TRAINING_DATA: data_identity(corpus)}


def check_same_run(state: dict[str, Any], now: Identity, settings: Settings, where: Path) -> None:
    """Keys that only one side has are not compared, so that a later release can add some."""
    options, before = settings.options.model_dump(mode="json"), state["identity"]
    waived = [*_TUNABLE_KEYS] * bool(options["resume_from"]) + [TRAINING_DATA] * options["allow_changed_data"]
    keys = [key for key in now if key in before and now[key] != before[key] and key not in waived]
    differences = []
    for key in keys:
        differences.append(f"  {key}: was {before[key]}, is now {now[key]}")
        changed = [name for name in _CAUSES.get(key, ()) if options[name] != state["options"].get(name, options[name])]
        differences += [f"    --{name}: was {state['options'][name]}, is now {options[name]}" for name in changed]
    if differences:
        lines = [f"{where} belongs to a different run:", *differences]
        if set(keys) <= set(_TUNABLE_KEYS):
            lines.append(f"To go on with the change, pass --resume_from {where}.")
        if keys == [TRAINING_DATA]:
            lines.append("To go on with the changed data, pass --allow_changed_data.")
        lines.append(
            "To start afresh, choose another --output_dir, or pass --override_checkpoints, "
            "which moves the old run aside."
        )
        raise UserError("\n".join(lines))


def _fault(checkpoint: Checkpoint, ranks: Ranks) -> str | None:
    with ranks.together():
        mine = checkpoint.fault(ranks.index, ranks.count)
    return ranks.first_of(mine)


def _newest_whole(output: Path, ranks: Ranks) -> tuple[Checkpoint | None, list[Checkpoint]]:
    """And the damaged ones after it."""
    damaged: list[Checkpoint] = []
    for checkpoint in reversed(ranks.on_first(lambda: stored.checkpoints_in(output))):
        if not (fault := _fault(checkpoint, ranks)):
            return checkpoint, damaged
        console.notice(f"{checkpoint.path} is damaged and is passed over: {fault}")
        damaged.append(checkpoint)
    return None, damaged


def origin(settings: Settings) -> str | None:
    return settings.options.resume_from and str(Path(settings.options.resume_from).resolve())


def origin_id(settings: Settings) -> str | None:
    """The id of the checkpoint that --resume_from names, while that exists."""
    try:
        return settings.options.resume_from and str(Checkpoint(Path(settings.options.resume_from)).state()["id"])
    except (OSError, ValueError, KeyError, stored.Damaged):
        return None


def _has_same_origin(state: dict[str, Any], settings: Settings) -> bool:
    """The origin may have been rotated out and the project moved, so its place beside the output folder counts too."""

    def place(options: dict[str, Any]) -> str | None:
        return options["resume_from"] and os.path.relpath(options["resume_from"], options["output_dir"])

    if (named := origin_id(settings)) and named == state.get("origin_id"):
        return True
    return state["origin"] == origin(settings) or place(state["options"]) == place(settings.options.model_dump())


def _is_restart(state: dict[str, Any], settings: Settings) -> bool:
    """A pre-empted `--resume_from` run is started again with the same flags, and must not go back to its beginning."""
    recorded, options = state["options"], settings.options.model_dump(mode="json")
    if options["learning_rate"] is None:
        adapted = bool(recorded["lora_r"] or recorded["load_lora_from"])
        options["learning_rate"] = default_learning_rate(recorded["objective"], adapted)
    now = {f"--{name}": options[name] for name in _TUNABLE} | _from_json(settings)
    return _has_same_origin(state, settings) and all(state["identity"].get(key, now[key]) == now[key] for key in now)


def find(settings: Settings, ranks: Ranks) -> Checkpoint | None:
    """Changes nothing on disk."""
    options, output = settings.options, settings.output
    newest, damaged = (None, []) if options.override_checkpoints else _newest_whole(output, ranks)
    if options.resume_from and not (newest and _is_restart(newest.state(), settings)):
        chosen = Checkpoint(Path(options.resume_from))
        if not chosen.is_ours:
            raise UserError(f"--resume_from: {chosen.path} is not a checkpoint. Name a run's step_N folder.")
        if fault := _fault(chosen, ranks):
            raise UserError(f"--resume_from: {chosen.path} is damaged: {fault}. Choose another.")
        return chosen
    if damaged and newest is None:
        raise UserError(f"every checkpoint in {output} is damaged. Pass --override_checkpoints to start afresh.")
    return newest


def is_finished_without_checkpoints(settings: Settings, now: Identity, steps: int) -> bool:
    """A `final/` whose checkpoints were deleted is never trained over without being asked."""
    options, final = settings.options, settings.output / ownership.FINAL
    if options.measuring or options.override_checkpoints or not disk.is_occupied(final):
        return False
    record = folder.read_run(settings.output)
    if record.get("steps") != steps or any(
        record["options"][name] != getattr(options, name) for name in NAMES_THE_MODEL
    ):
        raise UserError(
            f"{final} exists, with no checkpoint to go on from. Choose another --output_dir, "
            "or pass --override_checkpoints, which moves it aside."
        )
    check_same_run(record, now, settings, settings.output)
    console.say(f"This run is already finished. The model is in {final}")
    return True


def clear_the_way(settings: Settings, start: Checkpoint | None) -> None:
    """Once the run is sure to go ahead: put aside whatever could later be taken for its own. First rank only."""
    options, output = settings.options, settings.output
    present = stored.checkpoints_in(output)
    is_own = start is not None and start.is_in(output) and not options.override_checkpoints
    later = [each for each in present if not (is_own and start and each.step <= start.state()["step"])]
    in_use = (
        options.model_name,
        options.load_lora_from,
        options.ref_model,
        options.reward_model,
        str(start.path) if start else None,
    )
    chosen_by_hand = start is not None and origin(settings) == str(start.path.resolve())
    if is_own and not chosen_by_hand:
        with disk.writing(output):
            for damaged in later:  # `find` passed over them
                damaged.path.rename(disk.unused_name(output / f"damaged_{damaged.path.name}"))
    elif later or options.override_checkpoints or (start and not is_own):
        folder.move_aside(output, later, in_use)
