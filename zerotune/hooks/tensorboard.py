"""TensorBoard."""

from collections.abc import Sequence
from pathlib import Path

from typing_extensions import override

from zerotune import ownership
from zerotune.formats import Json
from zerotune.hooks.tracker import Tracker, scalars


class TensorBoard(Tracker):
    """Writes one event file. A resumed run writes it anew from its history, so no step is in it twice."""

    name = "TensorBoard"

    def __init__(self, folder: Path, history: Sequence[Json]) -> None:
        with self.guarded():
            from torch.utils.tensorboard import SummaryWriter

            for earlier in folder.glob(ownership.EVENT_FILES):
                earlier.unlink()
            suffix = Path(ownership.EVENT_FILES).suffix
            self.writer = SummaryWriter(
                folder / ownership.TENSORBOARD, max_queue=1000, flush_secs=10, filename_suffix=suffix
            )
        for line in history:
            self.log(line)

    @override
    def write(self, line: Json) -> None:
        for name, value in scalars(line).items():
            self.writer.add_scalar(name, value, line["step"])

    @override
    def close(self) -> None:
        if not self.has_failed:
            with self.guarded():
                self.writer.close()
