"""What `train` returns."""

import html
from pathlib import PosixPath
from typing import TYPE_CHECKING, Any

from zerotune import ownership
from zerotune.errors import UserError
from zerotune.formats import Json

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_REPORT_HEIGHT = 720


class Result(PosixPath):
    """A run's output folder. It reads all from there, so `Result("runs/x")` opens any run."""

    @property
    def history(self) -> list[Json]:
        """The lines of metrics.jsonl: one for each step, and one for each evaluation."""
        from zerotune.checkpoint.folder import read_metrics

        return read_metrics(self)

    @property
    def metrics(self) -> Json:
        """The latest value of each metric, such as `loss`, `eval_loss` and `step`."""
        latest: Json = {}
        for line in self.history:
            latest |= line
        return latest

    @property
    def model_folder(self) -> PosixPath:
        """The export: the best model if the run kept one, and otherwise the last."""
        from zerotune.checkpoint.results import exported_result

        folder = PosixPath(exported_result(self))
        if not folder.is_dir():
            raise UserError(f"{self} has no export yet. Finish the run, or use zerotune.export.")
        return folder

    def load_model(self, **arguments: Any) -> "PreTrainedModel | PeftModel":
        """The export, with its base model if it is an adapter. The arguments are `from_pretrained`'s."""
        from zerotune.api.trained import load_export

        return load_export(self, self.model_folder, arguments)

    def load_tokenizer(self, **arguments: Any) -> "PreTrainedTokenizerBase":
        """The export's tokenizer, whose chat template gives the prompts that were trained on."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model_folder, **arguments)

    def _repr_html_(self) -> str | None:
        """A notebook shows the report. The frame keeps the page's styles and the notebook's apart."""
        report = self / ownership.REPORT
        if not ownership.is_ours(report):
            return None
        page = html.escape(report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:{_REPORT_HEIGHT}px;border:0"></iframe>'
