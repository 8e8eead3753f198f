"""Options once the objective, the device and the memory plan have decided every default and every "auto"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from zerotune.options.deepspeed_json import DeepSpeedJson, JsonClass
from zerotune.options.sections import (
    FLASH_KERNELS,
    FUSED_KERNELS,
    KERNELS,
    Adapters,
    Model,
    Optimizer,
    Precision,
    Schedule,
    Speed,
)

LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 3e-2}
"""For each precision, the relative difference that rounding leaves between the losses of two short, equivalent runs."""


def revision_key(name: str, revision: str | None) -> str:
    """A hub repository with the revision that was asked for."""
    return f"{name}@{revision or 'main'}"


@dataclass(frozen=True)
class NewLora:
    """A LoRA adapter to create."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ()
    """If empty, every linear layer and expert."""
    is_rank_stabilized: bool = False
    whole_modules: tuple[str, ...] = ()
    """The modules that train in full beside it."""
    parameters: tuple[str, ...] = ()
    """Further targets, which are bare parameters."""


class UsedTokens(NamedTuple):
    """The ids of the added tokens that a run's data holds."""

    anywhere: tuple[int, ...] = ()
    as_target: tuple[int, ...] = ()

    def union(self, other: "UsedTokens") -> "UsedTokens":
        """The tokens of both."""
        anywhere = {*self.anywhere, *other.anywhere}
        as_target = {*self.as_target, *other.as_target}
        return UsedTokens(tuple(sorted(anywhere)), tuple(sorted(as_target)))

    def without(self, other: "UsedTokens") -> "UsedTokens":
        """The tokens that the other does not use in the same way."""
        anywhere = set(self.anywhere).difference(other.anywhere)
        as_target = set(self.as_target).difference(other.as_target)
        return UsedTokens(tuple(sorted(anywhere)), tuple(sorted(as_target)))


class LoadingRules(NamedTuple):
    """How a run's models are built. A run records these, so that it resumes on the very model that it began with."""

    keeps_own_class: bool = True
    """Whether a model is built as its checkpoint's own class, and not always as a causal LM."""
    chooses_targets: bool = True
    """Whether zerotune chooses the modules that an adapter goes on, and not peft."""
    lets_peft_choose: bool = False
    """Whether the targets go to peft as they are, with its defaults and its regular expressions, as a recipe's do."""
    quantizes_experts: bool = True
    """Whether --load_in_4bit includes fused experts."""
    checks_tensors: bool = True
    """Whether a model or an adapter is refused if its stored tensors do not match it."""
    keeps_stored_tensors: bool = True
    """Whether ZeRO-3 too uses a stored LM head that the config ties, and the frozen tensors in an adapter's file."""
    grows_only_as_needed: bool = True
    """Whether the embeddings keep their size where the tokenizer has further tokens that the run never uses."""
    grows_every_table: bool = True
    """Whether added tokens get usable rows in every table of tokens, and not only in the embeddings and the head."""
    fingerprints_rewritten_weights: bool = False
    """Whether the fingerprint covers base weights that loading an adapter has rewritten."""
    keeps_alpha_a_float: bool = False
    """Whether a new adapter's alpha stays 16.0 and does not become 16. The fingerprint tells the two apart."""
    samples_on_the_host: bool = False
    """Whether its sampler takes its random numbers from `migration.noise`."""
    reads_images: bool = False
    """Whether the run's data has images, so that its models get their vision towers and their processors' templates."""


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load any model of a run: the one that trains, a reference model or a reward model."""

    name: str
    revision: str | None = None
    flag: str = "--model_name"
    """The option that named the model, for messages."""
    has_score_head: bool = False
    """Whether it has a reward model's or a classifier's head in place of the LM head."""
    classes: tuple[str, ...] = ()
    """The names of that head's outputs. Without any, it has one output."""
    learns_to_score: bool = True
    """Whether that head may be a new one. A model that only scores must have its head stored."""
    rope_scaling: Mapping[str, Any] | None = field(default=None, hash=False)
    """What `--rope_scaling` changes in the config's rotary embeddings."""
    trust_remote_code: bool = False
    ignored_tensors: str | None = None
    """A regular expression for stored tensors that the model need not have a place for."""
    commits: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The commit that the run reads of each hub repository, by `revision_key`."""
    vocabulary: int = 0
    """The fewest rows that the embeddings must have."""
    random_init: bool = False
    seed: int = 0
    """For the weights that are new."""
    tokenizer_name: str | None = None
    added_tokens: tuple[str, ...] = ()
    chat_template: str | None = None
    """What replaces the tokenizer's own template, as `--chat_template` names it."""
    new_lora: NewLora | None = None
    stored_lora: str | None = None
    """The folder or hub id of an adapter to load."""
    used_tokens: UsedTokens = UsedTokens()
    """A new adapter also trains the embeddings of those that the model has never trained."""
    recorded_rows: tuple[int, ...] | None = None
    """The tokens whose embeddings the adapter of a run that has begun trains. They replace `used_tokens`."""
    load_in_4bit: bool = False
    trainable: str | None = None
    """A regular expression for the parameters that train, if not all do."""
    router_loss_weight: float | None = None
    """An override of the coefficient in the model's config."""
    trains_vision: bool = False
    max_pixels: int | None = None
    unused_modules: tuple[str, ...] = ()
    """Those of a trained vision tower that its output does not depend on. They get no adapter."""
    loading: LoadingRules = LoadingRules()

    @classmethod
    def of(
        cls,
        model: Model,
        adapters: Adapters,
        seed: int,
        chat_template: str | None = None,
        has_score_head: bool = False,
        control_tokens: tuple[str, ...] = (),
        commits: Mapping[str, str] | None = None,
        loading: LoadingRules | None = None,
        max_pixels: int | None = None,
    ) -> Self:
        """The model that trains. `has_score_head` and `control_tokens` come from the objective's needs."""
        commits = commits or {}
        assert model.model_name is not None
        new_lora = None
        loading = loading or LoadingRules()
        if adapters.lora_r:
            alpha = adapters.lora_alpha or 2.0 * adapters.lora_r
            if alpha.is_integer() and not loading.keeps_alpha_a_float:
                alpha = int(alpha)  # peft declares it as an int.
            new_lora = NewLora(
                rank=adapters.lora_r,
                alpha=alpha,
                dropout=adapters.lora_dropout,
                targets=adapters.lora_targets,
                is_rank_stabilized=adapters.use_rslora,
                whole_modules=adapters.modules_to_save,
                parameters=adapters.lora_target_parameters,
            )
        revision = commits.get(revision_key(model.model_name, model.model_revision), model.model_revision)
        return cls(
            name=model.model_name,
            revision=revision,
            commits=commits,
            ignored_tensors=model.ignore_tensors,
            has_score_head=has_score_head,
            rope_scaling=model.rope_scaling,
            trust_remote_code=model.trust_remote_code,
            random_init=model.random_init,
            seed=seed,
            tokenizer_name=model.tokenizer_name,
            added_tokens=(*model.special_tokens, *control_tokens),
            chat_template=chat_template,
            new_lora=new_lora,
            stored_lora=adapters.load_lora_from,
            load_in_4bit=adapters.load_in_4bit,
            trainable=model.trainable,
            router_loss_weight=model.router_loss_weight,
            trains_vision=model.train_vision,
            max_pixels=max_pixels,
            loading=loading,
        )

    def pinned(self, name: str, revision: str | None = None) -> str | None:
        """The revision at which the run reads another model, adapter or tokenizer."""
        return self.commits.get(revision_key(name, revision), revision)

    @property
    def uses_lora(self) -> bool:
        return bool(self.new_lora or self.stored_lora)

    @property
    def lora_targets(self) -> tuple[str, ...]:
        if not self.new_lora:
            return ()
        return self.new_lora.targets + self.new_lora.parameters


class SamplingRoom(NamedTuple):
    """What a rank's memory allows while it samples."""

    gathers: bool = True
    """Whether the weights are gathered once for all tokens, and not layer by layer for each."""
    cached_tokens: int = 1 << 16
    """The most tokens in the key-value cache."""
    folds_adapter: bool = False
    """Whether there is room for a copy of the weights with the adapter folded in."""


def _allowed_kernels(speed: Speed, on_gpu: bool, uses_lora: bool) -> frozenset[str]:
    allowed = set(KERNELS) - set(speed.disable_kernels)
    if speed.attention == "sdpa":
        allowed -= set(FLASH_KERNELS)
    if speed.kernels == "off":
        allowed -= set(FUSED_KERNELS)
    elif speed.kernels == "auto" and not on_gpu:
        # On a CPU only LoRA is fused, because the other kernels need a C++ compiler there, and a minute to compile.
        if not uses_lora:
            return frozenset()
        allowed &= {"fused-linear"}
    return frozenset(allowed)


@dataclass(frozen=True)
class Execution:
    """How a model runs on its device. Apart from the precision and fp8, nothing here changes the result."""

    precision: Precision
    token_budget: int
    """The most tokens that a micro-batch computes."""
    checkpointed_layers: int
    """How many layers, counted from the first, have gradient checkpointing."""
    kernels: frozenset[str] = frozenset()
    """The kernels that may take the place of plain ones."""
    times_kernels: bool = False
    """Whether such a kernel must also prove to be faster."""
    fp8: bool = False
    shards_frozen_weights: bool = True
    """If not, a model that trains only in part stays whole on each rank, whatever the config's ZeRO stage."""
    shards_other_models: bool = True
    """The same for a reference model, a reward model and a teacher."""
    attention: tuple[Literal["flash", "sdpa"], ...] = ("flash", "sdpa")
    """The kinds of kernel that are allowed. The self-check takes the first that works."""
    layouts: tuple[Literal["packed", "padded"], ...] = ("packed", "padded")
    """Likewise, the layouts that are allowed."""
    shares_prefixes: bool = True
    divides_common_prefix: bool = True
    """Whether the ranks may divide the common prefix, which is the prefix that a whole step shares."""
    sampling_room: SamplingRoom = SamplingRoom()
    mlp_tile_tokens: int = 0
    """In a longer micro-batch, MLPs run on this many tokens at a time. With 0 they never do."""
    offloaded_above: int | None = None
    """Checkpointed layers' inputs go to the host in any micro-batch that has more tokens on this rank."""
    ranks_per_row: int = 1
    """The size of the groups of ranks that divide a row (sequence parallelism)."""
    divides_every_row: bool = False
    """If not, only an example over the token budget is divided."""
    must_divide: bool = False
    """Whether a model is refused if its rows cannot be divided. Otherwise they stay whole."""

    @classmethod
    def of(cls, speed: Speed, default_precision: Precision, on_gpu: bool, uses_lora: bool, layers: int) -> Self:
        """With the settings that need the least memory, which the plan then relaxes."""
        attention = cls.attention
        if speed.attention != "auto":
            attention = (speed.attention,)
        layouts = cls.layouts
        if speed.layout != "auto":
            layouts = (speed.layout,)
        return cls(
            precision=default_precision if speed.precision == "auto" else speed.precision,
            token_budget=1,
            checkpointed_layers=layers,
            kernels=_allowed_kernels(speed, on_gpu, uses_lora),
            times_kernels=on_gpu and speed.kernels != "compiled",
            fp8=speed.fp8,
            attention=attention,
            layouts=layouts,
            shares_prefixes=speed.prefix_sharing,
            divides_common_prefix=speed.prefix_across_ranks,
        )


@dataclass(frozen=True)
class OptimizerSpec:
    """The optimizer and its learning rate schedule, from the flags and the DeepSpeed JSON together."""

    optimizer: JsonClass
    """A class of torch.optim, or bitsandbytes' AdamW8bit."""
    learning_rate: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    max_grad_norm: float
    scheduler: JsonClass | Schedule
    """One of DeepSpeed's schedulers, or one of zerotune's."""
    warmup: float
    shortens_warmup: bool
    min_lr: float
    json_file: str
    """Where the two classes' further arguments came from, for messages."""

    @classmethod
    def of(cls, options: Optimizer, json: DeepSpeedJson, default_learning_rate: float) -> Self:
        """Combine the flags with the optimizer and the scheduler that the JSON names, if it names any."""
        name = {"adamw": "AdamW", "adamw_8bit": "AdamW8bit", "rmsprop": "RMSprop"}[options.optimizer]
        learning_rate = options.learning_rate
        if learning_rate is None:  # A learning rate of 0 is valid, so `or` would not do.
            learning_rate = default_learning_rate
        return cls(
            optimizer=json.optimizer or JsonClass(name, {}),
            learning_rate=learning_rate,
            weight_decay=options.weight_decay,
            betas=options.adam_betas,
            eps=options.adam_eps,
            max_grad_norm=options.max_grad_norm,
            scheduler=json.scheduler or options.lr_scheduler,
            warmup=options.warmup,
            shortens_warmup=options.shorten_warmup,
            min_lr=options.min_lr,
            json_file=json.file,
        )
