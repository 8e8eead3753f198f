"""`zerotune export`: turn a checkpoint into a Hugging Face folder."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from zerotune import console, disk
from zerotune.checkpoint import upload
from zerotune.checkpoint.stored import EXPORT_SHARD_GIB, Checkpoint, checkpoints_in
from zerotune.errors import UserError
from zerotune.settings.flags import Parser


def _check_destination(destination: Path) -> None:
    if disk.is_occupied(destination):
        raise UserError(f"{destination} exists and is not an empty folder. Name a new one.")
    if blocking := next((path for path in destination.parents if path.is_file()), None):
        raise UserError(f"{blocking} is a file, so {destination} cannot be a folder. Name another.")


def main(words: Sequence[str]) -> None:
    """Check the checkpoint and the destination, and export."""
    parser = Parser(
        "export", "Turn a checkpoint into a Hugging Face folder, on one CPU process.", "CHECKPOINT DEST [flags]"
    )
    parser.add_argument(
        "checkpoint",
        type=disk.user_path,
        metavar="CHECKPOINT",
        help="A step_N folder, or a run's folder for its newest.",
    )
    parser.add_argument(
        "destination",
        type=disk.user_path,
        nargs="?",
        metavar="DEST",
        help="A new or empty folder. An upload needs none.",
    )
    parser.add_argument("--push_to_hub", metavar="REPO", help="Upload the export to this Hugging Face repository.")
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
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="Default: the run's precision.")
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

    checkpoint = [Checkpoint(parsed.checkpoint), *checkpoints_in(parsed.checkpoint)][-1]
    if not checkpoint.is_ours:
        raise UserError(f"{checkpoint.path} is not a checkpoint. Name a run's step_N folder.")
    if parsed.destination:
        _check_destination(parsed.destination)
    if fault := checkpoint.fault():
        raise UserError(f"{checkpoint.path} is damaged: {fault}. Choose another.")

    console.quiet_libraries()
    from zerotune.checkpoint.export import export, mention_template_kwargs
    from zerotune.model.load import DTYPES

    # The repository comes first, so that a missing permission shows before a long export.
    repository = parsed.push_to_hub and upload.repository(parsed.push_to_hub, parsed.hub_private_repo != "false")
    with contextlib.ExitStack() as stack:
        folder = parsed.destination or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "export"
        limit = int(parsed.shard_gib * 2**30)
        export(checkpoint, folder.resolve(), parsed.merge, DTYPES.get(parsed.dtype), limit, parsed.base)
        console.say(f"Exported {checkpoint.path} to {folder}")
        if parsed.merge and checkpoint.state()["options"]["load_in_4bit"]:
            console.notice(
                "the adapter was trained on 4-bit weights and is merged into the unquantized ones, "
                "so the outputs differ somewhat"
            )
        mention_template_kwargs(checkpoint)
        if repository:
            upload.push(folder, repository)
