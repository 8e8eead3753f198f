"""The names of zerotune's outputs, and how it tells its own files from the user's.

It overwrites or deletes a file only if the content, or a checksum that it recorded, shows that it wrote the file.
Anything else is moved out of the way, with a notice.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from zerotune import console, disk
from zerotune.formats import ExportOrigin, FileEntry, Listing, LoggedGroup, LoggedRollout, SavedEpisode

RUN = "run.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
BENCH = "bench.json"
EVALUATION = "evaluation.csv"
SWEEP = "sweep.json"
RANKING = "ranking.csv"
LOG = "train.log"
"""What a run of a sweep has printed."""
FINAL = "final"
BEST = "best"
SAMPLES = "samples"
REFERENCE = "reference"
TENSORBOARD = "tensorboard"
TOKENS = "tokens"
STARTING = "starting_"
"""It begins the name of a folder with a model, an adapter or a tokenizer that was passed as an object."""
SAMPLER_WEIGHTS = "sampler_weights"
ROLLOUTS = "rollouts.jsonl"
GROUPS = "groups.jsonl"
EPISODES = "rollouts"
EXPORTS = (FINAL, BEST)
EVENT_FILES = f"{TENSORBOARD}/events.out.tfevents.*.zerotune"
ORIGIN = "zerotune.json"
"""In an export: the checkpoint that it came from, and its files."""
TRACE_MARK = "zerotune_trace"

_EPISODE_FILE = r"(eval_)?step_(?P<step>[0-9]+)\.jsonl"

# These are paths relative to an output folder.
_OF_ANY_RUN = rf"run\.json|(metrics|rollouts|groups)\.jsonl|report\.html|{EPISODES}/{_EPISODE_FILE}"
_OF_TRAINING = rf"{_OF_ANY_RUN}|samples/samples_epoch_\d+\.\w+"
_OF_MEASURING = rf"{_OF_ANY_RUN}|bench\.json|trace(_rank\d+)?\.json"
_FOLDERS = r"(damaged_|other_|kept_from_)?(step_\d+|final|best)(_\d+)?|previous(_\d+)?|wandb|sampler_weights"
_OF_OBJECTS = rf"{STARTING}(model|adapter|tokenizer)_[0-9a-f]{{16}}/.*"
_OF_TUNING = r"(other_)?tuned_deepspeed(_\d+)?\.json|tune/(planned_deepspeed\.json|trial_\d+/.*)"
_OF_TOKENS = r"tokens/\.?[0-9a-f]{16}(\.partial)?/.*"

_HEAD_BYTES = 1 << 16
_LINE_START = b'{"step": '
"""Every line of metrics.jsonl, rollouts.jsonl and groups.jsonl starts with this."""
_NAMES_SHOWN = 3


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_run(path: Path) -> bool:
    return all(key in _head(path) for key in (b'"format_version"', b'"run_id"', b'"identity"'))


def _starts_as_ours(line: bytes) -> bool:
    # A kill may have cut the last line short, even within its start.
    return line.startswith(_LINE_START[: len(line)])


def _is_metrics(path: Path) -> bool:
    # Other trainers write such lines too, so zerotune's run.json must lie beside them.
    if path.stat().st_size and not is_ours(path.with_name(RUN)):
        return False
    with path.open("rb") as file:
        for line in file:
            if not _starts_as_ours(line):
                return False
            is_whole = line.endswith(b"\n")
            if is_whole and b'loss": ' not in line:
                return False
    return True


def _is_log(path: Path, keys: list[str]) -> bool:
    """Whether each line of a file that is appended to has exactly these keys."""
    with path.open("rb") as file:
        for line in file:
            is_cut_short = not line.endswith(b"\n") and _starts_as_ours(line)
            if not is_cut_short and list(json.loads(line)) != keys:
                return False
    return True


def _is_episodes(path: Path) -> bool:
    """Such a file is written at once and is never empty. A copy in another folder is the user's."""
    if path.parent.name != EPISODES or not path.stat().st_size:
        return False
    keys = list(SavedEpisode.__annotations__)
    with path.open("rb") as file:
        return all(list(json.loads(line)) == keys for line in file)


def episode_files_after(output: Path, step: int) -> list[Path]:
    """The files in a run's rollouts/ that are named for a later step, whoever wrote them.

    After step 0 that is all of them, because a run that starts there also evaluates its starting model again.
    """
    paths = []
    for path in sorted(output.glob(f"{EPISODES}/*.jsonl")):
        match = re.fullmatch(_EPISODE_FILE, path.name)
        if match and (step == 0 or int(match["step"]) > step):
            paths.append(path)
    return paths


def samples_csv(samples: Collection[tuple[str, str]]) -> bytes:
    """The CSV file of these prompts and responses."""
    return disk.as_csv([("prompt", "response"), *samples])


def _is_samples(path: Path) -> bool:
    """The two files of an epoch prove each other. Notes added to either one make both the user's."""
    rows = [json.loads(line) for line in path.with_suffix(".jsonl").read_bytes().splitlines()]
    for row in rows:
        if isinstance(row.get("images"), list):  # The CSV file has only their labels, in the prompt.
            del row["images"]
    samples = [tuple(row.values()) for row in rows]
    return samples_csv(samples) == path.with_suffix(".csv").read_bytes()


# The keys are regular expressions for a file's name.
_PROOFS: dict[str, Callable[[Path], object]] = {
    RUN: _is_run,
    METRICS: _is_metrics,
    ROLLOUTS: lambda path: _is_log(path, ["step", *LoggedRollout.__annotations__]),
    GROUPS: lambda path: _is_log(path, list(LoggedGroup.__annotations__)),
    _EPISODE_FILE: _is_episodes,
    REPORT: lambda path: " · zerotune</title>".encode() in _head(path) and path.read_bytes().endswith(b"</html>"),
    BENCH: lambda path: {"format_version", "peak_tflops_source"} <= set(json.loads(_head(path))),
    EVALUATION: lambda path: re.match(rb"model(,(eval_\w+|score|sample_reward))+\r\n", _head(path)),
    SWEEP: lambda path: _head(path).startswith(b'{\n  "zerotune_sweep": '),
    RANKING: lambda path: _head(path).startswith(b"run,rank,group,state,"),
    r"trace(_rank\d+)?\.json": lambda path: TRACE_MARK.encode() in _head(path),
    r"samples_epoch_\d+\.(csv|jsonl)": _is_samples,
}


def is_ours(path: Path) -> bool:
    """Whether the content of a file with one of zerotune's names shows that zerotune wrote it."""
    # A file of the user's may hold anything, and one that a proof cannot even parse is not ours.
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        for pattern, proof in _PROOFS.items():
            if re.fullmatch(pattern, path.name) and proof(path):
                return True
    return False


def move_aside(path: Path) -> None:
    """Rename whatever is at this path."""
    if os.path.lexists(path):
        with disk.writing(path):
            moved = path.rename(disk.unused_name(path.with_name(f"other_{path.name}")))
        console.notice(f"{path} was not written by this run, and is now {moved}")


def make_way(*paths: Path) -> None:
    """Call this before writing to these paths."""
    # All are judged before any is moved, because one file may be the proof of another.
    foreign = [path for path in paths if not is_ours(path)]
    for path in foreign:
        move_aside(path)


def read_origin(folder: Path) -> ExportOrigin | None:
    """The zerotune.json of an export, or None if the folder is not one."""
    try:
        origin = json.loads((folder / ORIGIN).read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    if isinstance(origin, dict) and "checkpoint" in origin:
        return origin  # type: ignore[return-value]
    return None


def list_files(folder: Path) -> Listing:
    """The size and checksum of every file below the folder."""
    listing: Listing = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            listing[path.relative_to(folder).as_posix()] = file_entry(path)
    return listing


def file_entry(path: Path) -> FileEntry:
    """A file's size and checksum."""
    return {"bytes": path.stat().st_size, "xxh3_128": disk.checksum(path)}


def move_out_foreign(folder: Path, listing: Listing, unchecked: Collection[str]) -> None:
    """Before a folder is deleted, move what the user added or changed to kept_from_FOLDER beside it."""

    def foreign(paths: list[Path]) -> list[Path]:
        found = []
        for path in paths:
            name = path.relative_to(folder).as_posix()
            is_subfolder = path.is_dir() and not path.is_symlink()
            # A subfolder that has no listed file is moved as a whole.
            if is_subfolder and any(listed.startswith(f"{name}/") for listed in listing):
                found += foreign(list(path.iterdir()))
            elif name not in unchecked:
                is_unchanged = name in listing and path.is_file() and file_entry(path) == listing[name]
                if not is_unchanged:
                    found.append(path)
        return found

    paths = foreign(sorted(disk.contents(folder)))
    if not paths:
        return
    kept = disk.unused_name(folder.with_name(f"kept_from_{folder.name}"))
    for path in paths:
        target = kept / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    names = console.some([path.relative_to(folder) for path in paths[:_NAMES_SHOWN]], len(paths))
    console.notice(f"{folder} held files that zerotune cannot vouch for ({names}). They are now in {kept}")


def is_written_by_a_run(path: Path, output: Path, measuring: bool) -> bool:
    """Whether a run in `output` writes to, or replaces the folder of, this path."""
    pattern = _OF_MEASURING if measuring else rf"{_OF_TRAINING}|{FINAL}/.*"
    output = output.resolve()
    # If the path is a link, both its target and the link itself count.
    for location in (path.resolve(), path.parent.resolve() / path.name):
        if location.is_relative_to(output) and re.fullmatch(pattern, location.relative_to(output).as_posix()):
            return True
    return False


def is_output(path: Path, root: Path) -> bool:
    """Whether a file that was found in the data folder `root` is one of zerotune's outputs, and so is not data."""
    if path.name.startswith("other_metrics") and _head(path).startswith(_LINE_START):
        return True
    for parent in path.relative_to(root).parents:
        folder = root / parent
        inside = path.relative_to(folder).as_posix()
        is_model = (folder / ORIGIN).exists() or (folder / "rank_0.safetensors").exists()  # An export or a checkpoint.
        is_model_or_cache = is_model or folder.resolve() == disk.cache_folder().resolve()
        if re.fullmatch(f"{_OF_TUNING}|{_OF_TOKENS}|{_OF_OBJECTS}", inside) or (is_model_or_cache and folder != root):
            return True
        if re.fullmatch(rf"{_OF_TRAINING}|({_FOLDERS})/.*", inside) and is_ours(folder / RUN):
            return True
    return is_ours(path)  # This comes last, because it may read the whole file.
