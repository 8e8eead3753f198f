"""`zerotune export`: turn a checkpoint into a Hugging Face folder, or merge an adapter."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.checkpoint import upload
from zerotune.checkpoint.folder import read_run
from zerotune.checkpoint.results import model_in, named_checkpoint
from zerotune.checkpoint.stored import ADAPTER_CONFIG, EXPORT_SHARD_GIB, Checkpoint
from zerotune.errors import UserError
from zerotune.settings.flags import Parser


def _check_destination(destination: Path) -> None:
    if disk.is_occupied(destination):
        raise UserError(f"{destination} exists and is not an empty folder. Name a new one.")
    for parent in destination.parents:
        if parent.is_file():
            raise UserError(f"{parent} is a file, so {destination} cannot be a folder. Name another.")


def _checkpoint_or_adapter(path: Path) -> Checkpoint | Path:
    """What to export. A whole model's export stands for its checkpoint, while that exists."""
    checkpoint = named_checkpoint(path)
    if checkpoint:
        if fault := checkpoint.fault():
            raise UserError(f"{checkpoint.path} is damaged: {fault}. Choose another.")
        return checkpoint
    folder = Path(model_in(str(path), trust_remote_code=False))
    if (folder / ADAPTER_CONFIG).exists():
        return folder
    origin = ownership.read_origin(folder)
    if origin:
        source = Checkpoint(folder.resolve().parent / f"step_{origin['step']}")
        if not source.fault() and source.state()["id"] == origin["checkpoint"]:
            return source
    if (folder / "config.json").exists():
        raise UserError(f"{folder} is already a whole model, and its checkpoint is not beside it. Use it as it is.")
    raise UserError(f"{path} is not a checkpoint. Name a run's folder, its step_N folder, or an adapter's folder.")


def run(words: Sequence[str], on_checked: Callable[[], None] = lambda: None) -> None:
    """Check the checkpoint and the destination, and export. `on_checked` comes before the libraries are imported."""
    parser = Parser(
        "export", "Turn a checkpoint into a Hugging Face folder, on one CPU process.", "CHECKPOINT DEST [flags]"
    )
    parser.add_argument(
        "checkpoint",
        type=disk.user_path,
        metavar="CHECKPOINT",
        help="A step_N folder, a run's folder for its best or else its newest, or an adapter's folder.",
    )
    parser.add_argument(
        "destination",
        type=disk.user_path,
        nargs="?",
        metavar="DEST",
        help="A new or empty folder. An upload needs none.",
    )
    parser.add_argument("--push_to_hub", metavar="REPO", help="Upload the export to this Hugging Face repository.")
    parser.add_argument("--hub_revision", metavar="BRANCH", help="The branch to upload to. (default: main)")
    parser.add_argument(
        "--hub_private_repo",
        choices=("true", "false"),
        type=str.lower,
        nargs="?",
        help="Whether a repository that has to be created is private. (default: true)",
    )
    parser.add_argument("--merge", action="store_true", help="Merge an adapter into its base model.")
    parser.add_argument(
        "--base", type=os.path.expanduser, metavar="MODEL", help="Where an adapter's base model is, if it has moved."
    )
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="Default: each tensor's in the source.")
    parser.add_argument(
        "--trust_remote_code", action="store_true", help="Run the Python code that comes with the model."
    )
    parser.add_argument("--ignore_tensors", metavar="REGEX", help="As for training.")
    parser.add_argument(
        "--shard_gib",
        type=float,
        default=EXPORT_SHARD_GIB,
        metavar="N",
        help="The size of a weights file. (default: %(default)s)",
    )
    parsed = parser.read(words)
    if not (parsed.destination or parsed.push_to_hub):
        parser.error("name the folder to write, DEST")
    if not 0 < parsed.shard_gib < 1 << 20:
        parser.error("--shard_gib must be above 0")

    if parsed.destination:
        _check_destination(parsed.destination)
    source = _checkpoint_or_adapter(parsed.checkpoint)

    on_checked()
    from zerotune.checkpoint.adapter_folder import export_adapter
    from zerotune.checkpoint.export import ExportOptions, export, mention_differences
    from zerotune.model.loading.load import DTYPES

    options = ExportOptions(
        merge=parsed.merge,
        dtype=DTYPES.get(parsed.dtype),
        shard_bytes=int(parsed.shard_gib * 2**30),
        base=parsed.base and model_in(parsed.base, parsed.trust_remote_code),
        trust_remote_code=parsed.trust_remote_code,
        ignore_tensors=parsed.ignore_tensors,
        completes_side_files=True,
    )
    # The repository comes first, so that a missing permission shows before a long export.
    repository = parsed.push_to_hub and upload.repository(parsed.push_to_hub, parsed.hub_private_repo != "false")
    with contextlib.ExitStack() as stack:
        folder = parsed.destination or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "export"
        if isinstance(source, Path):
            export_adapter(source, folder.resolve(), options)
            console.say(f"Exported {source} to {folder}")
            run = read_run(source.resolve().parent)
            if run and ownership.read_origin(source):
                mention_differences(run["options"], parsed.merge)
        else:
            export(source, folder.resolve(), options)
            console.say(f"Exported {source.path} to {folder}")
            mention_differences(source.state()["options"], parsed.merge)
        if repository:
            upload.push(folder, repository, parsed.hub_revision)


def main(words: Sequence[str]) -> None:
    """Export what the words name."""
    run(words, console.quiet_libraries)
