"""`zerotune train`, which is also what `finetune.py` and `deepspeed --module zerotune` run."""

from collections.abc import Sequence

from zerotune.commands import read_options
from zerotune.engine.stop import StopRequest
from zerotune.options.flags import Parser


def main(words: Sequence[str]) -> None:
    _, settings = read_options(Parser("train", "Fine-tune a model. With no model and no data, run the demo."), words)
    stop = StopRequest(settings.options.max_minutes)
    with stop.listening():
        from zerotune.run import train  # imports torch and DeepSpeed, which --help and a mistyped flag do without

        train(settings, stop)
