"""Every option, declared once. The flags, the YAML keys and docs/options.md all come from here."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, field_validator

LOSSES_WITHOUT_REFERENCE = ("simpo", "slic", "orpo")
LOSSES = ("sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down", *LOSSES_WITHOUT_REFERENCE)


def option(default: Any, help: str, **limits: Any) -> Any:
    return Field(default=default, description=help, **limits)


Words = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Share = Annotated[float, Field(ge=0, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )


class General(_Section):
    output_dir: str | None = option(None, "Where the run is kept. Default: runs/MODEL-DATA.", min_length=1)
    deepspeed_config: str = option("zero3", "A DeepSpeed JSON, or zero3, zero3_offload, zero3_offload_params or zero2.")
    seed: int = option(42, "Seeds the order of examples, the held-out rows, new weights and dropout.", ge=0, lt=2**63)
    batch_size: int = option(8, "Examples in a step, over all ranks. The DeepSpeed JSON's, where it gives one.", ge=1)
    num_train_epochs: float = option(3, "Passes over the data.", gt=0, le=10**15)
    max_steps: int = option(-1, "Optimizer steps to run, in place of --num_train_epochs. -1: go by epochs.", ge=-1)
    eval_steps: int = option(0, "Evaluate every N steps, as well as before the first and after the last.", ge=0)
    eval_batch_size: int = option(4, "The most held-out examples that a rank evaluates at once.", ge=1)
    verbose: bool = option(False, "Show the libraries' warnings and logs.")


class Model(_Section):
    model_name: str | None = option(None, "A hub id or a folder.", min_length=1)
    model_revision: str | None = option(None, "A branch, tag or commit of the hub model.")
    tokenizer_name: str | None = option(None, "A hub id or a folder. Default: the model's.")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    random_init: bool = option(False, "Build the model from its config alone, with random weights.")
    special_tokens: Words = option((), "Tokens to add to the vocabulary.")
    trainable: str | None = option(None, "Train only the parameters whose name this regular expression is found in.")
    router_loss_weight: float | None = option(None, "Weight of an MoE's balancing loss. Default: the model's.", ge=0)


class Data(_Section):
    dataset_name: Words = option(
        ("tatsu-lab/alpaca",), "Hub ids, files or folders, each with optional settings: SOURCE::weight=2,limit=1000."
    )
    eval_dataset: Words = option((), "Held-out sources. Default: a source's own split, else --eval_fraction.")
    eval_split: Literal["validation", "test"] = option("validation", "The split to hold out where a source has both.")
    eval_fraction: Share = option(0.05, "The share of rows held out. 0 turns a source's own split off too.")
    preprocessor: str = option("auto", "auto, the name of a format or of an entry point, or FILE.py:FUNCTION.")
    columns: Words = option((), "OURS=THEIRS: read our field from their column. OURS= ignores a column.")
    chat_template: str | None = option(None, "A Jinja file to use in place of the tokenizer's template.")
    chat_template_date: datetime.date | None = option(
        None, "The date, as YYYY-MM-DD, for a chat template that prints one. Default: the day on which the run began."
    )
    apply_chat_template: bool = option(False, "Treat string prompts and answers as user and assistant turns.")
    max_length: int = option(2048, "Tokens in a prompt and its answer. A longer answer is cut on the right.", ge=2)
    max_prompt_length: int | None = option(None, "Tokens in a prompt. A longer one is cut on the left.", ge=1)
    max_examples: int | None = option(None, "Train on the first N examples that are not held out.", ge=1)
    max_eval_examples: int | None = option(None, "Hold out at most N examples.", ge=0)
    no_shuffle: bool = option(False, "Train in file order.")
    skip_bad_rows: bool = option(False, "List the rows that cannot be read and go on without them.")
    encoding: str = option("utf-8", "The text encoding of data files.")


class Objective(_Section):
    objective: Literal["sft", "csft", "dpo", "kto", "reward", "ppo"] | None = option(
        None, "Default: dpo for pairs, kto for labels, else sft."
    )
    loss: str = option("sigmoid", f"For dpo: {', '.join(LOSSES)} or FILE.py:FUNCTION.")
    beta: float | None = option(None, "The loss's scale. Default: 0.1, but 2.0 for simpo and 1.0 for slic.", gt=0)
    label_smoothing: float = option(
        0.0, "For sigmoid (cDPO), robust and simpo: the share of flipped pairs.", ge=0, lt=0.5
    )
    simpo_margin: float = option(0.5, "The margin that simpo asks for, in log-prob a token (gamma / beta).", ge=0)
    slic_lambda: float = option(0.1, "The weight of slic's term on the chosen answer.", ge=0)
    sft_weight: float = option(0.0, "For dpo: add this much of the SFT loss on the chosen answer.", ge=0)
    ref_model: str | None = option(None, "The reference, with the same vocabulary. Default: the starting model.")
    desirable_weight: float = option(1.0, "For kto: the weight of desirable rows.", gt=0)
    undesirable_weight: float = option(1.0, "For kto: the weight of undesirable rows.", gt=0)
    desirable_share: float = option(1.0, "Train on this share of the desirable rows.", ge=0, le=1)
    undesirable_share: float = option(1.0, "Train on this share of the undesirable rows.", ge=0, le=1)
    kto_zero_baseline: bool = option(False, "For kto: take z = 0, which saves a forward pass a step.")
    reward_model: str | None = option(None, "Scores ppo's responses. Default: +1 or -1 from the label.")
    ppo_gamma: float = option(0.99, "For ppo: the discount.", ge=0, le=1)
    ppo_lambda: float = option(0.95, "For ppo: GAE's lambda.", ge=0, le=1)
    ppo_clip: float = option(0.5, "For ppo: the ratio is clipped to 1 plus or minus this.", gt=0)
    ppo_value_weight: float = option(0.01, "For ppo: the weight of the value term.", ge=0)
    ppo_kl_weight: float = option(0.1, "For ppo: the weight of the KL penalty.", ge=0)


class Optimizer(_Section):
    optimizer: Literal["adamw", "adamw_8bit", "rmsprop"] = option("adamw", "adamw_8bit needs the quant extra.")
    learning_rate: float | None = option(
        None,
        "The peak rate. Default: 2e-5 for sft and csft, 1e-5 for reward, else 1e-6; ten times that with LoRA.",
        ge=0,
    )
    lr_scheduler: Literal["cosine", "linear", "constant"] = option("cosine", "How the rate falls after warm-up.")
    min_lr: float = option(0.0, "The rate that cosine and linear fall to.", ge=0)
    warmup: float = option(0.01, "A share of the run if below 1, else steps.", ge=0)
    weight_decay: float = option(0.01, "Applied to matrices only.", ge=0)
    adam_betas: tuple[Share, Share] = option((0.9, 0.999), "Adam's two decay rates.")
    adam_eps: float = option(1e-8, "The optimizer's epsilon.", gt=0)
    max_grad_norm: float = option(
        1.0, "Clip the gradient to this norm; 0 does not. The JSON's gradient_clipping.", ge=0
    )


class Speed(_Section):
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "auto: bf16 on a GPU that has it, fp16 with loss scaling on one that has not, fp32 on CPU."
    )
    micro_batch_tokens: int | None = option(
        None, "Tokens that a rank runs at once; a longer example runs alone. Default: from the device's memory.", ge=1
    )
    gradient_checkpointing: Literal["all", "none", "auto"] | NonNegativeInt | None = option(
        None,
        "Layers to recompute in the backward pass: all (or true), none (or false), a number, or auto for the fastest "
        "that fits. Default: auto on a GPU, all on a CPU.",
    )
    attention: Literal["auto", "flash", "sdpa"] = option("auto", "auto: a flash kernel where one can run, else sdpa.")
    layout: Literal["auto", "packed", "padded"] = option("auto", "auto: packed, if the model passes the self-check.")
    kernels: Literal["auto", "compiled", "off"] = option(
        "auto", "Fuse the norm, rotary and MLP arithmetic with torch.compile. auto: on a GPU."
    )

    @field_validator("gradient_checkpointing", mode="before")
    @classmethod
    def _from_true_or_false(cls, value: object) -> object:
        return {"true": "all", "on": "all", "false": "none", "off": "none"}.get(str(value).lower(), value)


class Adapters(_Section):
    lora_r: int = option(0, "LoRA's rank. 0 trains the model itself.", ge=0)
    lora_alpha: float | None = option(None, "LoRA's scale is alpha / r. Default: twice the rank.", gt=0)
    lora_dropout: Share = option(0.0, "Dropout on the adapter's input.")
    lora_targets: Words = option((), "Names of the modules to adapt. Default: every linear layer but the head.")
    load_lora_from: str | None = option(None, "A peft adapter to go on training. The reference includes it.")
    load_in_4bit: bool = option(
        False, "Keep the frozen model in NF4, double-quantized. Needs LoRA and the quant extra."
    )


class Saving(_Section):
    checkpoint_steps: int = option(0, "Save every N steps. The last step is always saved.", ge=0)
    checkpoint_epochs: int = option(0, "Save every N epochs.", ge=0)
    checkpoint_minutes: float = option(30.0, "Save when this long has passed since the last save. 0: never.", ge=0)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints to keep.", ge=1)
    keep_best: bool = option(False, "Also keep the checkpoint with the lowest held-out loss.")
    background_save: bool = option(
        True, "Write checkpoints from a snapshot in host memory, if there is room for one, while training goes on."
    )
    save_only_model: bool = option(False, "Leave the optimizer state out of checkpoints. A resume starts it anew.")
    allow_changed_data: bool = option(False, "Resume although the training data has changed, and say what changed.")
    resume_from: str | None = option(None, "A checkpoint to go on from, in place of the newest.")
    override_checkpoints: bool = option(False, "Start afresh, and move the folder's earlier run aside.")
    max_minutes: float | None = option(None, "Save and leave with status 75 after this long.", gt=0)


class Samples(_Section):
    sample_prompts: str | None = option(None, "A data file of prompts to answer before training and after each epoch.")
    sample_max_new_tokens: int = option(128, "The longest answer to generate.", ge=1)
    override_base: bool = option(False, "Generate the starting model's samples again, though their file exists.")


class Measuring(_Section):
    bench_start: int = option(-1, "Benchmark: skip this many steps, time --bench_steps, and stop. -1: off.", ge=-1)
    bench_steps: int = option(100, "Steps to time.", ge=1)
    profile_start: int = option(-1, "Profile: skip this many steps, trace --profile_steps, and stop. -1: off.", ge=-1)
    profile_steps: int = option(4, "Steps to trace.", ge=1)
    wandb_name: str | None = option(None, "Log to Weights & Biases, as a run of this name.")
    wandb_project: str | None = option(None, "Log to this W&B project. Default: $WANDB_PROJECT, else zerotune.")
    wandb_entity: str | None = option(None, "The W&B team or user.")


SECTIONS = (General, Model, Data, Objective, Optimizer, Speed, Adapters, Saving, Samples, Measuring)


class Options(Measuring, Samples, Saving, Adapters, Speed, Optimizer, Objective, Data, Model, General):
    """All of a command's options, frozen. `model_fields_set` holds those that did not come from a default."""

    def given(self, name: str) -> bool:
        return name in self.model_fields_set

    @property
    def measuring(self) -> bool:
        """Benchmark and profile runs never evaluate, save or resume."""
        return self.bench_start >= 0 or self.profile_start >= 0

    @property
    def has_reference(self) -> bool:
        return self.objective in ("kto", "ppo") or (
            self.objective == "dpo" and self.loss not in LOSSES_WITHOUT_REFERENCE
        )

    @property
    def adapted(self) -> bool:
        return self.lora_r > 0 or self.load_lora_from is not None

    @property
    def checkpointed_layers(self) -> int:
        """The number of layers with gradient checkpointing, once the plan has resolved the option."""
        assert isinstance(self.gradient_checkpointing, int)
        return self.gradient_checkpointing
