"""The keys whose counterpart is more than another name. Each function returns the options that its keys set."""

import importlib.util
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.objectives import grpo, grpo_options
from zerotune.objectives.kto import KTO
from zerotune.objectives.sft import SFT
from zerotune.options.fields import Fraction, Numbers, Words
from zerotune.options.sections import TRACKERS, Saving
from zerotune.settings.recipes.datasets import interval
from zerotune.settings.recipes.long_context import ranks_per_sequence
from zerotune.settings.recipes.reading import RecipeReader

PAIR_LOSSES = ("sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down", "orpo", "simpo")
LORA_KEYS = ("lora_r", "lora_alpha", "lora_dropout", "use_rslora")
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_hf", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"), "adamw_8bit"),
    "rmsprop": "rmsprop",
}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    "inverse_sqrt": "inverse_sqrt",
}
_OTHER_TRACKERS = (
    "azure_ml",
    "clearml",
    "codecarbon",
    "comet_ml",
    "dagshub",
    "dvclive",
    "neptune",
    "swanlab",
    "trackio",
)
_HALF_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
_ALL_CHECKPOINTS = 100_000  # Without save_total_limit, Trainer keeps every checkpoint.
# These are Trainer's defaults.
_PER_DEVICE = 8
_SAVE_STEPS = 500
_CPO_BETA = 0.1
_CPO_GAMMA = 0.5


def _is_grpo(reading: RecipeReader) -> bool:
    return (
        reading.values.get("objective") == grpo.GRPO.name
        or any(key in reading for key in (*grpo.GRPO.implied_by, "environment_factory"))
        or reading.values.get("loss_type") in grpo_options.LOSSES
    )


def samples(reading: RecipeReader) -> bool:
    """Whether the recipe is for one of TRL's trainers that sample completions."""
    return _is_grpo(reading) or "teacher_model_name_or_path" in reading


def reward_model(reading: RecipeReader) -> Json:
    """TRL puts the reward model before the functions, and zerotune after them."""
    options = {"reward_model": reading.values["reward_model_name_or_path"]}
    weights = reading.get("reward_weights", Numbers)
    if weights:
        options["reward_weights"] = [*weights[1:], weights[0]]
    return options


def teacher(reading: RecipeReader) -> Json:
    """TRL's distillation is on-policy, and its beta chooses the divergence."""
    if reading.get("beta", float, 1.0) != 1:
        reading.refuse("beta", "Distillation from a recipe has the reverse KL divergence, which is beta: 1.")
    reading.defaults |= {"on_policy": True, "learning_rate": 1e-6}
    return {"teacher_model": reading.get("teacher_model_name_or_path", str), "beta": None}


def shuffling(reading: RecipeReader) -> Json:
    """In the trainers that sample, this decides the order. In SFT, it shuffles once more before Trainer does."""
    shuffles = reading.get("shuffle_dataset", bool)
    if samples(reading):
        return {"no_shuffle": not shuffles}
    if shuffles:
        reading.recipe.differences.append("shuffle_dataset is not followed, so the examples come in another order")
    return {}


def dropout(reading: RecipeReader) -> Json:
    """The trainers that sample leave dropout on unless this is set, and the others turn it off."""
    disables = reading.get("disable_dropout", bool)
    if not disables and not samples(reading):
        reading.refuse("disable_dropout", "With dropout, a model would differ from its own reference.")
    reading.recipe.disables_dropout = disables
    if disables and samples(reading) and reading.get("use_peft", bool, False):
        return {"lora_dropout": 0.0}
    return {}


def prompt_column(reading: RecipeReader) -> Json:
    """As in open-r1, the column's text becomes a user's message."""
    reading.defaults["system_prompt"] = ""
    return {"columns": [*reading.get("columns", Words, ()), f"prompt={reading.get('dataset_prompt_column', str)}"]}


def simpo(reading: RecipeReader) -> Json:
    """TRL has SimPO in its CPO trainer, whose margin is not divided by beta and whose SFT term is on by default."""
    is_simpo = reading.values.get("loss") == "simpo" or reading.get("loss_type", Words) == ("simpo",)
    if not is_simpo:
        for key in ("simpo_gamma", "cpo_alpha"):
            if key in reading:
                reading.refuse(key, "It belongs to loss_type: simpo. CPO's other losses are not implemented.")
        return {}
    if "loss_type" in reading and reading.is_recipe:
        reading.defaults |= {"beta": _CPO_BETA, "sft_weight": 1.0}
    elif "simpo_gamma" not in reading and "cpo_alpha" not in reading:
        return {}
    beta = reading.get("beta", PositiveFloat, _CPO_BETA)
    reading.defaults |= {"beta": beta, "simpo_margin": reading.get("simpo_gamma", NonNegativeFloat, _CPO_GAMMA) / beta}
    if "cpo_alpha" in reading:
        return {"sft_weight": reading.get("cpo_alpha", NonNegativeFloat)}
    return {}


def _data_parallel_ranks(reading: RecipeReader) -> int:
    """In Trainer, the ranks that divide a sequence share one per-device batch."""
    return reading.ranks // ranks_per_sequence(reading)


def batch(reading: RecipeReader) -> Json:
    """The global batch size."""
    if "per_device_train_batch_size" not in reading and "batch_size" in reading:
        reading.passes_over("gradient_accumulation_steps")
        return {}
    per_device = reading.get("per_device_train_batch_size", PositiveInt, _PER_DEVICE)
    size = per_device * reading.get("gradient_accumulation_steps", PositiveInt, 1) * _data_parallel_ranks(reading)
    if _is_grpo(reading):
        # TRL's batch size counts completions, and zerotune's counts prompts.
        group = reading.get("num_generations", PositiveInt, grpo_options.GRPOOptions().num_generations)
        if size % group:
            raise UserError(f"a step of {size} completions cannot be divided into groups of num_generations {group}.")
        size //= group
    if "per_device_train_batch_size" in reading or "gradient_accumulation_steps" in reading:
        return {"batch_size": size}
    # The recipe states no size, so the DeepSpeed JSON may still override this one.
    reading.defaults["batch_size"] = size
    return {}


def generation_batch(reading: RecipeReader) -> Json:
    """TRL counts micro-batches or completions, and zerotune counts optimizer steps."""
    key = "steps_per_generation"
    per_step = reading.get("gradient_accumulation_steps", PositiveInt, 1)
    if "generation_batch_size" in reading:
        key = "generation_batch_size"
        per_step *= reading.get("per_device_train_batch_size", PositiveInt, _PER_DEVICE) * _data_parallel_ranks(reading)
    elif not reading.is_recipe and "gradient_accumulation_steps" not in reading:
        return {}
    steps, remainder = divmod(reading.get(key, PositiveInt), per_step)
    if remainder:
        reading.refuse(key, f"Episodes are sampled for whole optimizer steps, so it must be a multiple of {per_step}.")
    return {"steps_per_generation": steps}


def delta(reading: RecipeReader) -> Json:
    """It limits a ratio, which is 1 in the first update on a batch."""
    samples_ahead = "steps_per_generation" in reading or "generation_batch_size" in reading
    if samples_ahead or reading.get("num_iterations", PositiveInt, 1) > 1:
        reading.refuse("delta", "Two-sided clipping is not implemented.")
    reading.passes_over("delta")
    return {}


def top_k(reading: RecipeReader) -> Json:
    """Older recipes turn it off with -1."""
    return {"top_k": 0} if str(reading.values["top_k"]) == "-1" else {}


def optimizer(reading: RecipeReader) -> Json:
    """Paged and fused variants compute the same update."""
    name = reading.get("optim", str)
    if name not in _OPTIMIZERS:
        reading.refuse("optim", f"Use one of {', '.join(_OPTIMIZERS)}, or name an optimizer in the DeepSpeed JSON.")
    return {"optimizer": _OPTIMIZERS[name]}


def betas(reading: RecipeReader) -> Json:
    """Adam's two betas."""
    return {"adam_betas": [reading.get("adam_beta1", Fraction, 0.9), reading.get("adam_beta2", Fraction, 0.999)]}


def schedule(reading: RecipeReader) -> Json:
    """The schedule, its floor and its warm-up."""
    name = reading.get("lr_scheduler_type", str)
    options: Json = {}
    if name:
        if name not in _SCHEDULES:
            reading.refuse("lr_scheduler_type", f"Use one of {', '.join(_SCHEDULES)}.")
        options["lr_scheduler"] = _SCHEDULES[name]
    floor = reading.get("lr_scheduler_kwargs", dict[Literal["min_lr", "min_lr_rate"], NonNegativeFloat], {})
    expected_floors = 1 if name == "cosine_with_min_lr" else 0
    if len(floor) != expected_floors:
        raise UserError(
            "lr_scheduler_type: cosine_with_min_lr goes with either min_lr or min_lr_rate in lr_scheduler_kwargs."
        )
    if "min_lr_rate" in floor:
        if "learning_rate" not in reading:
            raise UserError("lr_scheduler_kwargs: min_lr_rate is a fraction of learning_rate, so state that too.")
        floor = {"min_lr": floor["min_lr_rate"] * reading.get("learning_rate", NonNegativeFloat)}
    if name == "constant":  # Trainer's has no warm-up.
        reading.passes_over("warmup_steps", "warmup_ratio")
    elif "warmup_steps" in reading or "warmup_ratio" in reading:
        # As in Trainer, a number of steps other than 0 overrides the ratio.
        options["warmup"] = reading.get("warmup_steps", NonNegativeFloat) or reading.get("warmup_ratio", Fraction, 0)
    return options | dict(floor)


def precision(reading: RecipeReader) -> Json:
    """Mixed precision decides, and otherwise the weights' type does."""
    bf16 = reading.get("bf16", Literal["auto"] | bool)
    fp16 = reading.get("fp16", Literal["auto"] | bool)
    if bf16 is True and fp16 is True:
        raise UserError("bf16 and fp16 are both true. Choose one.")
    dtypes = Literal["auto", "bfloat16", "float16", "float32"]
    dtype = reading.get("dtype", dtypes) or reading.get("torch_dtype", dtypes)
    if bf16 is True:
        return {"precision": "bf16"}
    if fp16 is True:
        return {"precision": "fp16"}
    if dtype in _HALF_PRECISIONS:
        return {"precision": _HALF_PRECISIONS[dtype]}
    if bf16 is False:
        return {"precision": "fp32"}
    return {}


def lora(reading: RecipeReader) -> Json:
    """As in TRL, LoRA's keys count only with use_peft."""
    lists = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save")
    # Beside zerotune's own --model_name, --lora_r needs no use_peft.
    if not reading.get("use_peft", bool, "model_name_or_path" not in reading):
        given = [key for key in (*LORA_KEYS, *lists) if key in reading]
        if given:
            reading.recipe.remarks.append(f"all weights train, because {', '.join(given)} need use_peft: true")
        # These keys are also zerotune's options, and None unsets them.
        return dict.fromkeys((*LORA_KEYS, "lora_target_parameters"))
    if "use_peft" in reading and "load_lora_from" not in reading:
        reading.defaults |= {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
    targets = list(reading.get("lora_target_modules", Words, ()))
    modules_to_save = list(reading.get("lora_modules_to_save", Words, ()))
    options = {}
    if targets:
        options["lora_targets"] = targets
    if modules_to_save:
        options["modules_to_save"] = modules_to_save
    return options


def _options_by_loss_type() -> dict[str, Json]:
    options: dict[str, Json] = {}
    for name in PAIR_LOSSES:
        options[name] = {"loss": name}
    for name in ("nll", "chunked_nll"):
        options[name] = {"objective": SFT.name}
    for name in grpo_options.LOSSES:
        options[name] = {"objective": grpo.GRPO.name, "loss": name}
    options[KTO.name] = {"objective": KTO.name}
    options["apo_zero_unpaired"] = {"objective": KTO.name, "kto_zero_baseline": True}
    return options


def loss(reading: RecipeReader) -> Json:
    """The objective's loss. TRL lists an SFT term as a second loss."""
    names = reading.get("loss_type", Words, ("sigmoid",))
    weights = reading.get("loss_weights", list[float] | float, [1.0] * len(names))
    if not isinstance(weights, list):
        weights = [weights]
    if len(weights) != len(names):
        raise UserError("loss_weights must have one entry for each of loss_type.")
    weighted = dict(zip(names, weights, strict=True))
    options: Json = {}
    if len(weighted) > 1 and SFT.name in weighted:
        options["sft_weight"] = weighted.pop(SFT.name)
        reading.recipe.differences.append(
            "the SFT term is a mean over a step's tokens, and in TRL over a micro-batch's"
        )
    known = _options_by_loss_type()
    advice = (
        f"Use one of {', '.join(known)} with a weight of 1, to which a pair loss may add sft. "
        "--loss also has slic, or takes your own function."
    )
    if len(weighted) != 1:
        reading.refuse("loss_type", advice)
    name, weight = weighted.popitem()
    if name not in known:
        reading.refuse("loss_type", advice)
    if weight != 1.0:
        reading.refuse("loss_weights", advice)
    return known[name] | options


def sampling(reading: RecipeReader) -> Json:
    """The order of the examples."""
    strategy = reading.get("train_sampling_strategy", str)
    if strategy not in ("random", "sequential"):
        reading.recipe.differences.append(
            f"train_sampling_strategy: {strategy} is not followed, and the order is random"
        )
    return {"no_shuffle": strategy == "sequential"}


def text_column(reading: RecipeReader) -> Json:
    """TRL reads this column only from rows of plain text, and `text` is its default."""
    name = reading.get("dataset_text_field", str) or reading.get("text_column", str)
    if name == "text":
        return {}
    return {"columns": [*reading.get("columns", Words, ()), f"text={name}"]}


def eos_token(reading: RecipeReader) -> Json:
    """The token that ends a turn."""
    reading.recipe.eos_token = reading.get("eos_token", str)
    return {"stop_tokens": [reading.recipe.eos_token]}


def saving(reading: RecipeReader) -> Json:
    """When to save, and how many checkpoints to keep."""
    # YAML's own reader takes `no` for false.
    strategy = reading.get("save_strategy", Literal["no", "steps", "epoch", "best", False], "steps")
    options: Json = {}
    if strategy == "epoch":
        options["checkpoint_epochs"] = 1
        reading.passes_over("save_steps")
    elif strategy == "best":
        options["keep_best"] = True
        reading.passes_over("save_steps")
    elif strategy != "steps":  # Saving cannot be turned off, because the last step is always saved.
        reading.passes_over("save_steps", "save_strategy")
    elif "save_steps" in reading or "save_strategy" in reading:
        options = interval(reading, "checkpoint_steps", reading.values.get("save_steps", _SAVE_STEPS))
    is_scheduled = "checkpoint_epochs" in options or "checkpoint_steps" in options

    limit = reading.get("save_total_limit", int)
    if limit:
        options["keep_checkpoints"] = limit
    elif is_scheduled:
        limit = _ALL_CHECKPOINTS
        reading.defaults["keep_checkpoints"] = limit
    if is_scheduled and int(limit) > Saving().keep_checkpoints and "keep_checkpoints" not in reading:
        reading.defaults["checkpoint_minutes"] = 0  # Timed checkpoints would displace those that are wanted.
    return options


def _as_switch(value: object) -> bool | None:
    return {"true": True, "yes": True, "false": False, "no": False}.get(str(value).lower())


def resuming(reading: RecipeReader) -> Json:
    """A run always resumes from its own folder."""
    value = reading.values["resume_from_checkpoint"]
    if _as_switch(value) is None:
        return {"resume_from": value}
    reading.passes_over("resume_from_checkpoint")
    return {}


def repository(reading: RecipeReader) -> Json:
    """zerotune's option is the repository's id, and Trainer's is a switch."""
    value = reading.values.get("push_to_hub")
    switch = _as_switch(value)
    if not switch:
        reading.passes_over("hub_model_id")
        # A value that is no switch is already a repository's id.
        return {"push_to_hub": None if switch is False else value}
    if "hub_model_id" not in reading and "output_dir" not in reading:
        raise UserError("--push_to_hub needs a repository's id, such as my-name/my-model.")
    # As in Trainer, the repository is by default named after the output folder.
    return {"push_to_hub": reading.get("hub_model_id", str) or Path(reading.values["output_dir"]).absolute().name}


def trackers(reading: RecipeReader) -> Json:
    """Trainer knows more trackers than zerotune does."""
    names = reading.get("report_to", Words)
    report_to = []
    for name in names:
        if name in _OTHER_TRACKERS:
            reading.recipe.unused.append(f"report_to {name}")
        elif name != "all":
            report_to.append(name)
    if "all" in names:  # In Trainer, this means all that are installed.
        report_to += [name for name in TRACKERS if importlib.util.find_spec(name)]
    return {"report_to": report_to}


def noted(reading: RecipeReader) -> Json:
    """Whether these make a difference depends on the data and the model, so the run says it once it has them."""
    recipe = reading.recipe
    recipe.packs = reading.get("packing", bool, False)
    recipe.masks_user_turns = reading.get("assistant_only_loss", bool, False)
    recipe.quantizes_twice = reading.get("use_bnb_nested_quant", bool, False)
    return {}
