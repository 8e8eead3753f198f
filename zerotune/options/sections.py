"""The options that every objective shares. An objective declares its own in its file."""

import datetime
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from zerotune.options.fields import Fraction, JsonObject, OnResume, Section, Words, option

PER_START = OnResume.PER_START
FREE = OnResume.FREE
FIXED = OnResume.FIXED
DELIBERATE = OnResume.DELIBERATE
SAME_DATA = OnResume.SAME_DATA
SAME_WEIGHTS = OnResume.SAME_WEIGHTS

NEW_LORA = (
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_targets",
    "lora_target_parameters",
    "use_rslora",
    "modules_to_save",
)
"""The options that describe a new adapter. A stored adapter has its own."""
TRACKERS = ("wandb", "tensorboard", "mlflow")
FUSED_KERNELS = ("fused-linear", "fused-layers", "fused-head", "fused-fp8")
FLASH_KERNELS = ("flash-attn-3", "flash-attn-4", "cudnn")
KERNELS = (*FUSED_KERNELS, *FLASH_KERNELS, "fla")
Precision = Literal["bf16", "fp16", "fp32"]
Schedule = Literal["cosine", "linear", "constant", "inverse_sqrt"]


class General(Section):
    """Where a run is kept, how long it trains, and when it is evaluated."""

    output_dir: str | None = option(
        None, PER_START, "The run's output folder. Default: runs/MODEL-DATA.", is_path=True, min_length=1
    )
    deepspeed_config: str = option(
        "zero3", PER_START, "A DeepSpeed JSON file, or one of zero3, zero3_offload, zero3_offload_params and zero2."
    )
    seed: int = option(
        42, FIXED, "Seeds the order of examples, the eval split, new weights and dropout.", ge=0, lt=2**63
    )
    batch_size: int = option(
        8, FIXED, "Examples per optimizer step, over all ranks. The DeepSpeed JSON may set it.", ge=1
    )
    drop_last: bool = option(False, FIXED, "Leave out an epoch's last step if it has fewer examples than the others.")
    num_train_epochs: float = option(3, FREE, "Passes over the training data.", gt=0, le=10**15)
    max_steps: int = option(-1, FREE, "Optimizer steps to run. With -1, --num_train_epochs decides.", ge=-1)
    eval_steps: int = option(0, FREE, "Evaluate every N steps, as well as before the first and after the last.", ge=0)
    eval_epochs: int = option(0, FREE, "Evaluate every N epochs.", ge=0)
    early_stopping_patience: int = option(
        0,
        FREE,
        "End the run once N evaluations in a row have not lowered the eval loss. It implies --keep_best. "
        "0 turns this off.",
        ge=0,
    )
    eval_batch_size: int = option(4, FREE, "The most eval examples in one micro-batch.", ge=1)
    follow_trainer: bool = option(
        False,
        FIXED,
        "Take the order of examples, the warm-up and LoRA's defaults from TRL and transformers' Trainer. "
        "Their recipes turn this on.",
    )
    verbose: bool = option(False, PER_START, "Show the libraries' warnings and logs.")


class Model(Section):
    """The model to train, and its tokenizer."""

    model_name: str | None = option(None, SAME_WEIGHTS, "A hub id or a folder.", is_path=True, min_length=1)
    model_revision: str | None = option(None, SAME_WEIGHTS, "A branch, tag or commit of the hub model.")
    tokenizer_name: str | None = option(None, SAME_DATA, "A hub id or a folder. Default: the model's.", is_path=True)
    rope_scaling: JsonObject | None = option(
        None,
        FIXED,
        """Extend the model's context by scaling its rotary embeddings, as in '{"rope_type": "yarn", "factor": 4}'. """
        "The export's config carries it.",
    )
    trust_remote_code: bool = option(False, PER_START, "Run the Python code that comes with a model or a run.")
    ignore_tensors: str | None = option(
        None, FREE, "A regular expression for stored tensors that a model has no place for, and does not need."
    )
    random_init: bool = option(False, SAME_WEIGHTS, "Build the model from its config alone, with random weights.")
    special_tokens: Words = option((), SAME_DATA, "Tokens to add to the vocabulary.")
    trainable: str | None = option(
        None, FIXED, "Train only the parameters whose name contains a match of this regular expression."
    )
    train_vision: bool = option(
        False, FIXED, "Train the vision tower and its projector too, in full or with LoRA as the rest of the model."
    )
    router_loss_weight: float | None = option(
        None, FIXED, "The weight of an MoE's load-balancing loss. Default: the model's.", ge=0
    )


class Data(Section):
    """The training and eval data, and how rows become tokens."""

    dataset_name: Words = option(
        ("tatsu-lab/alpaca",),
        SAME_DATA,
        "Hub ids, files or folders, each with optional settings: SOURCE::weight=2,limit=1000.",
    )
    eval_dataset: Words = option(
        (), SAME_DATA, "The eval data. Default: a source's own validation split, or else rows that are held out."
    )
    eval_split: Literal["validation", "test", "none"] = option(
        "validation", SAME_DATA, "A source's own split to evaluate on. If it has none, --eval_fraction applies."
    )
    eval_fraction: Fraction | None = option(
        None,
        SAME_DATA,
        "The fraction of rows held out for evaluation. With 0, a source's own split is not used either. "
        "Default: 0.05, and at most 1,000 rows.",
    )
    eval_rows: int | None = option(
        None, SAME_DATA, "The number of rows held out for evaluation, in place of --eval_fraction.", ge=1
    )
    preprocessor: str = option(
        "auto", SAME_DATA, "auto, the name of a format or of an entry point, or FILE.py:FUNCTION."
    )
    columns: Words = option(
        (), SAME_DATA, "OURS=THEIRS reads zerotune's field OURS from your column THEIRS. OURS= ignores a column."
    )
    chat_template: str | None = option(
        None,
        SAME_DATA,
        "A chat template in place of the tokenizer's: a Jinja file, its text, another model's id or folder, or chatml.",
        is_path=True,
    )
    chat_template_kwargs: JsonObject | None = option(
        None,
        SAME_DATA,
        'Variables for the chat template, as JSON, such as {"enable_thinking": false}. A column of this name '
        "overrides them for its row.",
    )
    chat_sequences: Literal["per_turn", "whole"] = option(
        "per_turn",
        SAME_DATA,
        "per_turn trains each assistant turn after the prompt that it has at inference. whole renders a "
        "conversation once, so earlier turns are trained as the template shows them in the history.",
    )
    stop_tokens: Words = option(
        (), SAME_DATA, "The tokens that end a turn, besides EOS. Default: the model's and the chat template's."
    )
    chat_template_date: datetime.date | None = option(
        None,
        SAME_DATA,
        "The date, as YYYY-MM-DD, for a chat template that prints one. Default: the day on which the run began.",
    )
    apply_chat_template: bool | None = option(
        None,
        SAME_DATA,
        "Treat string prompts and answers as user and assistant turns. Default: only instruction rows, such as "
        "Alpaca's, and only if the model has a chat template.",
    )
    system_prompt: str | None = option(
        None, SAME_DATA, "A system message for each row that has none. It makes conversations of string rows."
    )
    max_length: int | None = option(
        None,
        SAME_DATA,
        "The most tokens in a sequence. A longer answer is truncated. Default: the model's context length.",
        ge=2,
    )
    document_length: int | None = option(
        None,
        SAME_DATA,
        "The most tokens in a piece of a document. Default: --max_length if that is given, and otherwise 2,048.",
        ge=2,
    )
    drop_long_rows: bool = option(False, SAME_DATA, "Drop a row that is over --max_length, and do not truncate it.")
    max_prompt_length: int | None = option(
        None, SAME_DATA, "The most tokens in a prompt. A longer one is truncated on the left.", ge=1
    )
    streaming: bool = option(
        False, FIXED, "Read and tokenize the training data while training, and not before. It needs --max_steps."
    )
    shuffle_buffer: int = option(
        10_000, FIXED, "With --streaming, the number of rows that are shuffled together.", ge=1, le=10_000_000
    )
    max_examples: int | None = option(
        None, SAME_DATA, "Use only the first N training examples. Later rows are not tokenized.", ge=1
    )
    max_eval_examples: int | None = option(None, SAME_DATA, "Use at most N eval examples.", ge=0)
    desirable_share: float = option(1.0, FIXED, "Train on this fraction of the desirable rows.", ge=0, le=1)
    undesirable_share: float = option(1.0, FIXED, "Train on this fraction of the undesirable rows.", ge=0, le=1)
    min_rating: float | None = option(
        None, SAME_DATA, "Of rated answers, those with at least this rating are the good ones."
    )
    image_root: str | None = option(
        None, SAME_DATA, "The folder that the rows' image paths start from. Default: the data file's.", is_path=True
    )
    fetch_images: bool = option(False, SAME_DATA, "Download the images that rows give as URLs, once, before training.")
    max_pixels: int | None = option(
        None,
        SAME_DATA,
        "Lower the processor's limit on an image's size to this many pixels. The export's processor keeps it.",
        ge=1,
    )
    no_shuffle: bool = option(False, FIXED, "Train in file order.")
    skip_bad_rows: bool = option(False, SAME_DATA, "List the rows that cannot be read, and train without them.")
    encoding: str = option("utf-8", SAME_DATA, "The text encoding of all data files. FILE::encoding=NAME sets one's.")


class Optimizer(Section):
    """The optimizer and its learning rate schedule."""

    optimizer: Literal["adamw", "adamw_8bit", "rmsprop"] = option("adamw", FIXED, "adamw_8bit needs the quant extra.")
    learning_rate: float | None = option(
        None, DELIBERATE, "The peak learning rate. Default: the objective's, or ten times that with LoRA.", ge=0
    )
    lr_scheduler: Schedule = option("cosine", DELIBERATE, "How the learning rate decays after warm-up.")
    min_lr: float = option(0.0, DELIBERATE, "The learning rate that the cosine and linear schedules decay to.", ge=0)
    warmup: float = option(0.01, DELIBERATE, "Warm-up steps, or if below 1, their fraction of all steps.", ge=0)
    shorten_warmup: bool = option(True, DELIBERATE, "Shorten a warm-up that is longer than the run to a tenth of it.")
    weight_decay: float = option(0.01, DELIBERATE, "Weight decay, which applies only to matrices.", ge=0)
    adam_betas: tuple[Fraction, Fraction] = option((0.9, 0.999), DELIBERATE, "Adam's beta1 and beta2.")
    adam_eps: float = option(1e-8, DELIBERATE, "The optimizer's epsilon.", gt=0)
    max_grad_norm: float = option(
        1.0, DELIBERATE, "Clip the gradient to this norm; 0 turns clipping off. The DeepSpeed JSON may set it.", ge=0
    )


class Speed(Section):
    """How the model runs on the device. `resolved.Execution` is this section without its "auto" values."""

    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", FIXED, "auto means bf16 on a GPU that has it, fp16 with loss scaling on other GPUs, and fp32 on a CPU."
    )
    micro_batch_tokens: int | None = option(
        None,
        PER_START,
        "The most tokens that a micro-batch computes, with a shared prefix counted once. A longer example runs alone. "
        "Default: chosen for the data and the device's memory.",
        ge=1,
    )
    gradient_checkpointing: Literal["all", "none", "auto"] | NonNegativeInt | None = option(
        None,
        PER_START,
        "The layers with gradient checkpointing: all (or true), none (or false), a number, or auto for the fastest "
        "that fits. Default: auto on a GPU, all on a CPU.",
    )
    mlp_tile_tokens: Literal["auto"] | NonNegativeInt = option(
        "auto",
        PER_START,
        "In a longer micro-batch, the MLPs run on this many tokens at a time. 0 turns tiling off, and auto uses it "
        "only if the longest example needs it.",
    )
    activation_offloading: Literal["auto", "true", "false"] = option(
        "auto",
        PER_START,
        "Keep the checkpointed layers' inputs in host memory until the backward pass. auto does so only for the "
        "micro-batches that would not fit otherwise.",
    )
    sequence_parallel: Literal["auto"] | PositiveInt = option(
        "auto",
        PER_START,
        "The number of ranks that divide each micro-batch's tokens among them. 1 turns this off, and auto "
        "divides only long examples, where they would not fit or would leave ranks idle.",
    )
    check_memory: bool = option(True, PER_START, "Refuse to start a run that does not fit the device's memory.")
    attention: Literal["auto", "flash", "sdpa"] = option(
        "auto", PER_START, "auto means a flash attention kernel where one can run, and otherwise sdpa."
    )
    layout: Literal["auto", "packed", "padded"] = option(
        "auto", PER_START, "auto means packed if the model passes the self-check, and otherwise padded."
    )
    prefix_sharing: bool = option(
        True,
        PER_START,
        "Compute a prefix once if several sequences of a micro-batch start with it, such as a system prompt.",
    )
    prefix_across_ranks: bool = option(
        True,
        PER_START,
        "Divide the prefix that a whole step shares among the ranks, which then exchange its keys and values.",
    )
    kernels: Literal["auto", "compiled", "off"] = option(
        "auto",
        PER_START,
        "The fused kernels for LoRA, norms, rotary embeddings, gates and the loss. auto times them on a GPU and keeps "
        "the faster ones, and on a CPU fuses only LoRA. compiled uses all that pass their check, and off none.",
    )
    disable_kernels: Words = option((), PER_START, f"Kernels that are not to be tried: any of {', '.join(KERNELS)}.")
    shard_frozen_weights: Literal["auto", "true", "false"] = option(
        "auto",
        PER_START,
        "Whether ZeRO-3 shards a frozen model: LoRA's base, a reference model, a reward model or a teacher. auto does "
        "so only if it does not fit whole on each rank.",
    )
    fp8: bool = option(
        False,
        FIXED,
        "Run the decoder layers' base matmuls in fp8, which changes the result. It needs a GPU from Ada or Hopper on.",
    )

    @field_validator("shard_frozen_weights", "activation_offloading", mode="before")
    @classmethod
    def _as_word(cls, value: object) -> object:
        # YAML and Python give true and false as booleans.
        return str(value).lower()

    @field_validator("gradient_checkpointing", mode="before")
    @classmethod
    def _from_true_or_false(cls, value: object) -> object:
        return {"true": "all", "on": "all", "false": "none", "off": "none"}.get(str(value).lower(), value)


class Adapters(Section):
    """LoRA and QLoRA."""

    lora_r: int = option(0, FIXED, "LoRA's rank. With 0, the model's own weights train.", ge=0, le=1 << 20)
    lora_alpha: float | None = option(None, FIXED, "LoRA's scale is alpha / r. Default: twice the rank.", gt=0)
    lora_dropout: Fraction = option(0.0, FIXED, "Dropout on the adapter's input.")
    lora_targets: Words = option(
        (),
        FIXED,
        "The names of the modules to adapt. Default: every linear layer and expert, but no router or LM head.",
    )
    lora_target_parameters: Words = option((), FIXED, "The names of bare parameters to adapt, such as fused experts.")
    use_rslora: bool = option(False, FIXED, "Scale LoRA by alpha / sqrt(r), which keeps high ranks stable.")
    modules_to_save: Words = option((), FIXED, "The names of modules that train in full beside the adapter.")
    load_lora_from: str | None = option(
        None, SAME_WEIGHTS, "A peft adapter to continue training. The reference model includes it.", is_path=True
    )
    load_in_4bit: bool = option(
        False, FIXED, "Keep the frozen model in NF4 with double quantization. It needs LoRA and the quant extra."
    )

    @property
    def uses_lora(self) -> bool:
        return self.lora_r > 0 or self.load_lora_from is not None


class Saving(Section):
    """Checkpoints, resuming and stopping."""

    checkpoint_steps: int = option(0, FREE, "Save every N steps. The last step is always saved.", ge=0)
    checkpoint_epochs: int = option(0, FREE, "Save every N epochs.", ge=0)
    checkpoint_minutes: float = option(30.0, FREE, "Save every N minutes; 0 turns this off.", ge=0)
    keep_checkpoints: int = option(2, FREE, "How many of the newest checkpoints to keep.", ge=1)
    keep_best: bool = option(
        False, FREE, "Also keep the checkpoint with the lowest eval loss, as the run's result, and export it to best/."
    )
    background_save: bool = option(
        True,
        PER_START,
        "Write checkpoints from a snapshot in host memory, if there is room for one, while training continues.",
    )
    save_only_model: bool = option(False, FREE, "Leave the optimizer state out of checkpoints. A resume resets it.")
    allow_changed_data: bool = option(
        False, PER_START, "Resume although the training data has changed, and say what changed."
    )
    resume_from: str | None = option(
        None, PER_START, "A checkpoint to resume from, in place of the newest.", is_path=True
    )
    override_checkpoints: bool = option(
        False, PER_START, "Start from scratch, and move the folder's earlier run aside."
    )
    max_minutes: float | None = option(None, PER_START, "Save and exit with status 75 after this many minutes.", gt=0)
    hang_minutes: float = option(
        30.0, FREE, "End a run of several ranks, with its last step saved, once it has not moved for this long.", gt=0
    )
    push_to_hub: str | None = option(
        None, PER_START, "Upload the result to this Hugging Face repository when the run ends.", min_length=1
    )
    hub_revision: str | None = option(
        None, PER_START, "The branch that --push_to_hub uploads to. Default: main.", min_length=1
    )
    hub_private_repo: bool = option(True, PER_START, "Whether a repository that --push_to_hub creates is private.")


class Samples(Section):
    """Answers that the model generates during training."""

    sample_prompts: str | None = option(
        None, FREE, "A data file of prompts to answer before training and after each epoch."
    )
    sample_max_new_tokens: int = option(128, FREE, "The most tokens to generate per answer.", ge=1)
    override_base: bool = option(
        False, PER_START, "Generate the starting model's samples again, although an earlier run in the folder has them."
    )


class Benchmarking(Section):
    """Benchmark and profile runs, which never evaluate, save or resume."""

    bench_start: int = option(
        -1, PER_START, "Benchmark: skip this many steps, time --bench_steps steps, and stop. -1 turns this off.", ge=-1
    )
    bench_steps: int = option(100, PER_START, "The number of steps to time.", ge=1)
    profile_start: int = option(
        -1, PER_START, "Profile: skip this many steps, trace --profile_steps steps, and stop. -1 turns this off.", ge=-1
    )
    profile_steps: int = option(4, PER_START, "The number of steps to trace.", ge=1)

    @property
    def is_on(self) -> bool:
        return self.bench_start >= 0 or self.profile_start >= 0


class Logging(Section):
    """Experiment trackers."""

    report_to: Words = option((), FREE, f"Where to log, besides metrics.jsonl: any of {', '.join(TRACKERS)}, or none.")
    run_name: str | None = option(None, FREE, "The run's name in W&B and MLflow.")
    wandb_name: str | None = option(None, FREE, "Log to Weights & Biases, as a run with this name.")
    wandb_project: str | None = option(None, FREE, "Log to this W&B project. Default: $WANDB_PROJECT, or zerotune.")
    wandb_entity: str | None = option(None, FREE, "The W&B team or user.")

    @property
    def trackers(self) -> set[str]:
        """Those that are asked for. Any of W&B's options asks for it."""
        if self.report_to == ("none",):
            return set()
        names = set(self.report_to) - {"none"}
        if self.wandb_name or self.wandb_project or self.wandb_entity:
            names.add("wandb")
        return names
