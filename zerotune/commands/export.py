"""`zerotune export`: turn a checkpoint into a Hugging Face folder."""

import os
from collections.abc import Sequence

from zerotune import console, disk
from zerotune.checkpoint.stored import EXPORT_SHARD_GIB, Checkpoint, checkpoints_in
from zerotune.errors import UserError
from zerotune.settings.flags import Parser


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
    parser.add_argument("destination", type=disk.user_path, metavar="DEST", help="A new or empty folder.")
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
    if not 0 < parsed.shard_gib < 1 << 20:
        parser.error("--shard_gib must be above 0")

    checkpoint = [Checkpoint(parsed.checkpoint), *checkpoints_in(parsed.checkpoint)][-1]
    if not checkpoint.is_ours:
        raise UserError(f"{checkpoint.path} is not a checkpoint. Name a run's step_N folder.")
    if disk.is_occupied(parsed.destination):
        raise UserError(f"{parsed.destination} exists and is not an empty folder. Name a new one.")
    if blocking := next((path for path in parsed.destination.parents if path.is_file()), None):
        raise UserError(f"{blocking} is a file, so {parsed.destination} cannot be a folder. Name another.")
    if fault := checkpoint.fault():
        raise UserError(f"{checkpoint.path} is damaged: {fault}. Choose another.")

    console.quiet_libraries()
    from zerotune.checkpoint.export import export, mention_template_kwargs
    from zerotune.model.load import DTYPES

    limit = int(parsed.shard_gib * 2**30)
    export(checkpoint, parsed.destination.resolve(), parsed.merge, DTYPES.get(parsed.dtype), limit, parsed.base)
    console.say(f"Exported {checkpoint.path} to {parsed.destination}")
    mention_template_kwargs(checkpoint)
