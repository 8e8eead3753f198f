"""Write the trainer's present weights as a server loads them, and refuse those that it cannot hold."""

import functools
import json
import math
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from zerotune import disk
from zerotune.distributed import experts, parameters
from zerotune.engine.build import LoadedModel, ModelSetup
from zerotune.engine.runner import Runner
from zerotune.errors import UserError, WriteFailed
from zerotune.formats import Json
from zerotune.inference.server.dialect import Dialect
from zerotune.model.loading.audit import ties, untied
from zerotune.model.loading.blueprint import has_same_type, skeleton
from zerotune.model.loading.load import DTYPES
from zerotune.model.lora import stored_adapter
from zerotune.model.lora.adapters import Adapter
from zerotune.model.source import weights_files
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights import WeightSource, stored_format
from zerotune.model.source.weights_files import Unread

_FILE_BYTES = 1 << 30
"""The first rank holds one file's tensors in host memory at a time."""
_OWN_SAMPLER = "or leave out --sampler_url."


def _settle(runner: Runner) -> None:
    if runner.engine:
        runner.engine.finish_prefetching()


def _refuse_new_tokens(loaded: LoadedModel, setup: ModelSetup, dialect: Dialect) -> None:
    rows = parameters.shape_of(loaded.runner.model.model.get_input_embeddings().weight)[0]
    if rows > setup.config.get_text_config().vocab_size:
        raise UserError(
            f"this run adds tokens to {setup.spec.name}, and {dialect.name} cannot grow its embeddings. Train and "
            f"serve a model that has them already, such as the merged export of an SFT run, {_OWN_SAMPLER}"
        )


def _beyond_low_rank(adapter: Adapter, dialect: Dialect) -> str | None:
    """What the adapter has that a server would refuse or, worse, skip."""
    config = adapter.config
    features = {
        "modules that train in full (--modules_to_save)": config.modules_to_save,
        "embedding rows that train, for new or untrained tokens": config.trainable_token_indices,
        "factors on fused experts (leave them out of --lora_target_modules)": config.target_parameters,
        "DoRA's magnitudes": config.use_dora,
        "biases that train": config.bias != "none" or config.lora_bias,
        "an initialization that changes the base weights": stored_adapter.rewrites_base(config),
    }
    if not dialect.reads_rank_patterns:
        features["a rank or an alpha per module"] = config.rank_pattern or config.alpha_pattern
    for feature, is_used in features.items():
        if is_used:
            return feature
    return None


class AdapterWriter:
    """Writes the adapter in peft's format."""

    def __init__(self, loaded: LoadedModel, setup: ModelSetup, dialect: Dialect) -> None:
        assert loaded.adapter is not None
        _refuse_new_tokens(loaded, setup, dialect)
        feature = _beyond_low_rank(loaded.adapter, dialect)
        if feature:
            raise UserError(
                f"the adapter has {feature}, which {dialect.name} cannot be given. Use plain LoRA or the whole model, "
                f"{_OWN_SAMPLER}"
            )
        self.runner = loaded.runner
        self.config = loaded.adapter.config
        # They are found by name, because none requires a gradient in an evaluation.
        self.factors: dict[str, Tensor] = {}
        for name, parameter in self.runner.model.model.named_parameters():
            if ".lora_" in name:
                self.factors[stored_adapter.name_in_file(name)] = parameter

    def _config(self) -> Json:
        config = self.config
        # peft's own list may be a regular expression, and the servers want the modules' names.
        modules = {name.partition(".lora_")[0].rpartition(".")[2] for name in self.factors}
        described = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": config.base_model_name_or_path,
            "target_modules": sorted(modules),
            "r": config.r,
            "lora_alpha": config.lora_alpha,
            "use_rslora": config.use_rslora,
            "rank_pattern": config.rank_pattern,
            "alpha_pattern": config.alpha_pattern,
        }
        if config.use_rslora and not (config.rank_pattern or config.alpha_pattern):
            # SGLang ignores use_rslora. This alpha over the rank is the same scale as alpha over the rank's root.
            described |= {"use_rslora": False, "lora_alpha": config.lora_alpha * math.sqrt(config.r)}
        return described

    def write(self, folder: Path) -> None:
        """All ranks call this, and the first one writes."""
        ranks = self.runner.ranks
        tensors = {}
        _settle(self.runner)
        with parameters.gathered(self.factors.values()):
            if ranks.is_first:
                tensors = {name: factor.detach().to("cpu", copy=True) for name, factor in self.factors.items()}
        with ranks.together(), disk.writing(folder):
            if ranks.is_first:
                save_file(tensors, folder / stored_adapter.WEIGHTS, {"format": "pt"})
                (folder / stored_adapter.CONFIG).write_text(json.dumps(self._config()))
                _share(folder)


def _share(folder: Path) -> None:
    """safetensors makes files that only their owner can read, and the server may run as another user."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


class ModelWriter:
    """Writes the whole model under its source's tensor names, gathering one tensor at a time."""

    def __init__(self, loaded: LoadedModel, setup: ModelSetup, dialect: Dialect) -> None:
        _refuse_new_tokens(loaded, setup, dialect)
        spec = setup.spec
        config = setup.config
        self.runner = loaded.runner
        model = self.runner.model.model
        if spec.load_in_4bit or stored_format(config):
            raise UserError(
                f"{spec.name} is quantized, and {dialect.name} cannot be given whole weights in that format. "
                f"Use an unquantized model or LoRA, {_OWN_SAMPLER}"
            )
        self.tensors = parameters.stored_tensors(model, with_frozen=True)
        if experts.is_divided(model):
            raise UserError(
                f"with expert parallelism, the weights cannot be gathered for {dialect.name}. "
                f"Remove expert_parallel from the DeepSpeed config, {_OWN_SAMPLER}"
            )

        self.source = None
        if not spec.random_init and has_same_type(model, config):
            self.source = WeightSource(spec.name, spec.revision, config, DTYPES[setup.execution.precision])
        if ties(config) and not ties(model.config):
            config = untied(config)
        self.layout = SourceLayout(skeleton(config, spec), self.source)

    def _not_loaded(self) -> dict[str, Unread]:
        """The server may run what the trainer has left out, such as a vision tower, and expects all of its tensors."""
        unread = {}
        if self.source:
            for key in self.layout.not_loaded:
                unread[key] = Unread(self.source.header(key).nbytes, functools.partial(self.source.__getitem__, key))
        return unread

    def write(self, folder: Path) -> None:
        """All ranks call this, and the first one writes."""
        ranks = self.runner.ranks
        pending = dict(self.tensors)

        def gather(name: str) -> Tensor:
            tensor = pending.pop(name)
            with parameters.gathered([tensor]):
                return tensor.detach().to("cpu", copy=True)

        _settle(self.runner)
        failure = None
        if ranks.is_first:
            unread = {}
            for name, tensor in self.tensors.items():
                nbytes = parameters.size_of(tensor) * tensor.element_size()
                unread[name] = Unread(nbytes, functools.partial(gather, name))
            try:
                with disk.writing(folder):
                    weights_files.write(folder, self.layout, unread, self._not_loaded(), _as_computed, _FILE_BYTES)
                    _share(folder)
            except WriteFailed as error:
                failure = error
        # The other ranks join each gather, in the same order. So must the first, even after its write has failed.
        for tensor in pending.values():
            with parameters.gathered([tensor]):
                pass
        with ranks.together():
            if failure:
                raise failure


def _as_computed(key: str, tensor: Tensor) -> Tensor:
    """The server gets the very values that the trainer's forward pass reads."""
    return tensor
