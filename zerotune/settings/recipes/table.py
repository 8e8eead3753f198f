"""What becomes of each key of a recipe. docs/migrating.md is generated from this table."""

import enum
import itertools
from collections.abc import Callable
from typing import NamedTuple

from zerotune.formats import Json
from zerotune.objectives.grpo import GRPO
from zerotune.objectives.kto import KTO
from zerotune.objectives.reward import RewardModeling
from zerotune.settings.recipes import conversions, datasets, long_context
from zerotune.settings.recipes.reading import RecipeReader

DEFAULTS: Json = {
    "follow_trainer": True,
    "lr_scheduler": "linear",
    "warmup": 0,
    "shorten_warmup": False,
    "weight_decay": 0,
    "max_length": 1024,
    "eval_split": "test",
}
"""TRL's defaults, where zerotune's are others."""
OBJECTIVE_DEFAULTS: dict[str, Json] = {
    RewardModeling.name: {"learning_rate": 1e-4, "drop_long_rows": True},
    KTO.name: {"no_shuffle": True},
    GRPO.name: {"vllm_importance_sampling_mode": "sequence_mask"},
}


class Outcome(enum.Enum):
    """The values are the page's headings."""

    MAPPED = "Keys that map exactly"
    DIFFERS = "Keys that train with a difference, which the run names"
    NO_EFFECT = "Keys that have no effect"
    REFUSED = "Keys that are refused"


class Rule(NamedTuple):
    """A row of the table."""

    outcome: Outcome
    keys: tuple[str, ...]
    meaning: str
    convert: Callable[[RecipeReader], Json] | None = None
    harmless: tuple[str, ...] = ()
    """The values, as lower-case text, that ask for what zerotune does anyway."""
    sets_defaults: bool = False
    """Whether it applies to every recipe, even one without its keys."""


def _mapped(keys: str, meaning: str, convert: Callable[[RecipeReader], Json], sets_defaults: bool = False) -> Rule:
    return Rule(Outcome.MAPPED, tuple(keys.split()), meaning, convert, sets_defaults=sets_defaults)


def _renamed(key: str, option: str, remark: str = "") -> Rule:
    def convert(reading: RecipeReader) -> Json:
        return {option: reading.values[key]}

    return _mapped(key, f"`--{option}`{remark}", convert)


def _differs(keys: str, meaning: str, *harmless: str) -> Rule:
    return Rule(Outcome.DIFFERS, tuple(keys.split()), meaning, harmless=harmless)


def _no_effect(keys: str, meaning: str) -> Rule:
    return Rule(Outcome.NO_EFFECT, tuple(keys.split()), meaning)


def _refused(keys: str, meaning: str, *harmless: str) -> Rule:
    return Rule(Outcome.REFUSED, tuple(keys.split()), meaning, harmless=harmless)


# fmt: off
RULES = (
    _renamed("model_name_or_path", "model_name"),
    _renamed("tokenizer_name_or_path", "tokenizer_name"),
    _renamed("ref_model_name_or_path", "ref_model"),
    _mapped("reward_model_name_or_path",
            "`--reward_model`. As in TRL, the first of `reward_weights` is then the model's.",
            conversions.reward_model),
    _mapped("teacher_model_name_or_path",
            "`--teacher_model` with `--on_policy`, at a learning rate of 1e-6. "
            "`beta` must be 1, the reverse KL divergence.",
            conversions.teacher),
    _mapped("per_device_train_batch_size gradient_accumulation_steps",
            "Their product with the number of ranks is `--batch_size`. For GRPO that product counts completions, "
            "so it is divided by `num_generations`.",
            conversions.batch, sets_defaults=True),
    _mapped("steps_per_generation generation_batch_size",
            "`--steps_per_generation`, which counts optimizer steps and not micro-batches. Each step takes whole "
            "groups in their order, where TRL shuffles the completions among the steps.",
            conversions.generation_batch),
    _renamed("environment_factory", "environment"),
    _mapped("top_k", "The same option.", conversions.top_k),
    _renamed("vllm_importance_sampling_cap", "vllm_importance_sampling_clip_max"),
    _renamed("per_device_eval_batch_size", "eval_batch_size"),
    _mapped("dataset_config dataset_config_name dataset_train_split dataset_test_split test_split_size datasets "
            "dataset_mixture dataset_mixer dataset_splits dataset_configs",
            "`--dataset_name` and `--eval_dataset`, as [sources with settings](data.md).", datasets.sources),
    _mapped("dataset_text_field text_column", "`--columns text=NAME`", conversions.text_column),
    _mapped("dataset_prompt_column", "`--columns prompt=NAME`, as a user's message after any `system_prompt`.",
            conversions.prompt_column),
    _mapped("shuffle_dataset", "For GRPO and distillation, `false` is `--no_shuffle`.", conversions.shuffling),
    _renamed("max_seq_length", "max_length"),
    _renamed("dataset_streaming", "streaming"),
    _renamed("max_train_samples", "max_examples"),
    _renamed("max_eval_samples", "max_eval_examples"),
    _renamed("chat_template_path", "chat_template"),
    _mapped("eos_token", "`--stop_tokens`", conversions.eos_token),
    _mapped("train_sampling_strategy", "`sequential` is `--no_shuffle`. Any other value gives a random order.",
            conversions.sampling),
    _mapped("optim", "`--optimizer`, for AdamW in 32 or 8 bits and for RMSprop.", conversions.optimizer),
    _mapped("adam_beta1 adam_beta2", "`--adam_betas`", conversions.betas),
    _renamed("adam_epsilon", "adam_eps"),
    _mapped("lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio",
            "`--lr_scheduler`, `--min_lr` and `--warmup`, for the linear, cosine, constant and inverse_sqrt schedules.",
            conversions.schedule),
    _mapped("bf16 fp16 dtype torch_dtype", "`--precision`. The optimizer always keeps fp32 weights.",
            conversions.precision),
    _mapped(f"use_peft {' '.join(conversions.LORA_KEYS)} lora_target_modules lora_target_parameters "
            "lora_modules_to_save",
            "`--lora_r`, `--lora_targets`, `--modules_to_save` and so on. peft itself resolves the targets.",
            conversions.lora),
    _mapped("disable_dropout",
            "For GRPO and distillation, `true` turns LoRA's dropout off. Elsewhere it must be `true`.",
            conversions.dropout),
    _mapped("loss_type loss_weights",
            f"`--loss`, for {', '.join(conversions.PAIR_LOSSES)}, each with an optional `sft` term. "
            "The main loss must have a weight of 1. `nll`, `kto`, `apo_zero_unpaired`, `dapo`, `grpo`, `dr_grpo` "
            "and `cispo` choose their objective.", conversions.loss),
    _mapped("simpo_gamma cpo_alpha", "`--simpo_margin`, which is gamma / beta, and `--sft_weight`. `loss_type: simpo` "
            "has the defaults of TRL's CPO trainer.", conversions.simpo, sets_defaults=True),
    _renamed("rpo_alpha", "sft_weight"),
    _renamed("router_aux_loss_coef", "router_loss_weight"),
    _mapped("eval_strategy evaluation_strategy eval_steps do_eval",
            "`--eval_steps` or `--eval_epochs`. Without them, a recipe trains on all rows and is not evaluated.",
            datasets.evaluation, sets_defaults=True),
    _mapped("save_strategy save_steps save_total_limit",
            "`--checkpoint_steps`, `--checkpoint_epochs` and `--keep_checkpoints`. The last step is always saved. "
            "A schedule that keeps more than two checkpoints turns the timed ones off.", conversions.saving),
    _renamed("load_best_model_at_end", "keep_best", ". The best model is in `best/`, and the last is in `final/`."),
    _mapped("resume_from_checkpoint", "`--resume_from`, for a checkpoint of zerotune's. A rerun resumes without it.",
            conversions.resuming),
    _mapped("push_to_hub hub_model_id", "`--push_to_hub REPO`. A new repository is private by default.",
            conversions.repository),
    _renamed("hub_model_revision", "hub_revision"),
    _mapped("report_to", "The same option. Trackers that zerotune lacks have no effect.", conversions.trackers),
    _renamed("deepspeed", "deepspeed_config"),
    _mapped("rope_scaling",
            "[The same option](long-context.md#extending-the-context). LLaMA-Factory's bare type, such as `yarn`, "
            "also needs its `factor` here.", long_context.rope_scaling),
    _mapped("model_init_kwargs",
            "Its `rope_scaling`, `rope_parameters`, `rope_theta` and `max_position_embeddings` become "
            "`--rope_scaling`. Give `dtype` and the other model keys at the top level.", long_context.model_arguments),
    _mapped("parallelism_config",
            "`cp_size` times `sp_size` is `--sequence_parallel`, also where `accelerate launch` sets them. As in "
            "Trainer, those ranks count once in the batch size. `tp_size` must be 1.",
            long_context.parallelism, sets_defaults=True),
    _mapped("activation_offloading",
            "The same option. In a recipe, `false` means `auto`. Axolotl's `legacy` and `disk` mean "
            "`true`, which uses host memory.", long_context.offloading),

    Rule(Outcome.DIFFERS, ("packing",),
         "A step has `--batch_size` examples, where TRL's has that many full rows. The run says which batch size "
         "would give the same tokens per step.", conversions.noted),
    Rule(Outcome.DIFFERS, ("assistant_only_loss",),
         "It is always on, and needs no generation tags in the template.", conversions.noted),
    Rule(Outcome.DIFFERS, ("use_bnb_nested_quant",), "Double quantization is always on.", conversions.noted),
    _differs("data_seed group_by_length", "The order of the examples is random, and follows --seed.", "false"),
    _differs("dataloader_drop_last", "No example is left out. --drop_last leaves out an epoch's last, smaller step.",
             "false"),
    _differs("average_tokens_across_devices", "The loss is always a mean over the tokens of all ranks.", "true"),
    _differs("auto_insert_empty_system_msg", "No empty system turn is added to a conversation.", "false"),

    _no_effect("padding_free pad_to_multiple_of pad_token packing_strategy eval_packing length_column_name",
               "Examples are packed without padding in any case."),
    _no_effect("attn_implementation use_flash_attention_2 use_liger_kernel use_liger liger_kernel_config torch_compile "
               "torch_compile_backend torch_compile_mode tf32 use_cache full_determinism use_cpu",
               "The engine chooses its device and kernels, and checks them against the model's own forward pass."),
    _no_effect("gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs "
               "auto_find_batch_size torch_empty_cache_steps",
               "The memory plan chooses the token budget and the checkpointed layers."),
    _no_effect("fsdp fsdp_config local_rank ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb "
               "ddp_broadcast_buffers ddp_static_graph ignore_bias_buffers", "DeepSpeed shards the model."),
    _no_effect("dataset_num_proc preprocessing_num_workers dataset_kwargs overwrite_cache "
               "remove_unused_columns no_remove_unused_columns label_names "
               "dataloader_num_workers dataloader_pin_memory dataloader_in_order "
               "dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context",
               "The data is tokenized once, into a cache on disk."),
    _no_effect("precompute_ref_log_probs precompute_ref_batch_size", "Reference log-probs are always precomputed."),
    _no_effect("use_vllm vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size ds3_gather_for_generation "
               "vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port "
               "vllm_server_timeout vllm_group_port vllm_max_model_length vllm_device "
               "use_transformers_continuous_batching use_transformers_paged "
               "transformers_continuous_batching_config cache_implementation",
               "The model that trains also samples, unless `--sampler_url` names [a server](servers.md)."),
    _no_effect("log_completions num_completions_to_print log_multimodal log_unique_prompts log_completions_hub_repo",
               "One group per step is always logged, and `--save_rollouts` keeps all."),
    _no_effect("bnb_4bit_quant_storage bnb_4bit_compute_dtype", "4-bit weights are computed in the run's precision."),
    _no_effect("lora_task_type", "The objective decides."),
    _no_effect("discopop_tau f_alpha_divergence_coef ref_model_mixup_alpha ref_model_sync_steps "
               "sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg "
               "entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target",
               "They tune features that are refused."),
    _no_effect("logging_steps logging_strategy logging_first_step logging_dir logging_nan_inf_filter log_level "
               "log_level_replica log_on_each_node disable_tqdm include_num_input_tokens_seen "
               "include_tokens_per_second skip_memory_metrics debug project trackio_space_id trackio_bucket_id "
               "trackio_static_space_id", "Every step is logged."),
    _no_effect("do_train do_predict eval_on_start eval_delay eval_accumulation_steps eval_do_concat_batches "
               "eval_use_gather_object batch_eval_metrics include_for_metrics prediction_loss_only bf16_full_eval "
               "fp16_full_eval generate_during_eval",
               "A run with eval data is also evaluated before its first step and after its last."),
    _no_effect("overwrite_output_dir save_on_each_node save_safetensors enable_jit_checkpoint "
               "restore_callback_states_from_checkpoint",
               "A rerun resumes, and a stop signal saves. `--override_checkpoints` starts again."),
    _no_effect("hub_strategy hub_always_push", "The result is uploaded once, at the end."),

    _refused("completion_only_loss", "Prompts are never in the loss. To learn them, join both into a text column.",
             "true"),
    _refused("truncation_mode truncation_side",
             "Answers are truncated on the right. --max_prompt_length truncates prompts on the left.",
             "keep_start", "right"),
    _refused("max_target_length", "--max_length limits the prompt and the answer together."),
    _refused("neftune_noise_alpha", "NEFTune is not implemented.", "0"),
    _refused("label_smoothing_factor", "The SFT loss has no label smoothing.", "0"),
    _refused("optim_args optim_target_modules", "An optimizer's further arguments go in the DeepSpeed JSON."),
    _refused("use_dora", "DoRA is not implemented. Plain LoRA and --use_rslora are.", "false"),
    _refused("load_in_8bit bnb_4bit_quant_type", "The only quantization is NF4, with --load_in_4bit.", "false", "nf4"),
    _refused("teacher_model_revision", "Download that revision of the teacher, and name its folder.", "main"),
    _refused("f_divergence_type ld_alpha use_weighting reference_free",
             "These variants of DPO are not implemented. --loss FILE.py:FUNCTION takes your own loss.",
             "false", "reverse_kl"),
    _refused("min_p generation_kwargs vllm_structured_outputs_regex",
             "Only --temperature, --top_p and --top_k shape the samples.", "0", "0.0", "{}"),
    _refused("repetition_penalty", "The samples follow the model's own distribution.", "1", "1.0"),
    _refused("top_entropy_quantile use_bias_correction_kl",
             "Every token is trained on, with an unbiased gradient of the KL term.", "1", "1.0", "true"),
    _refused("multi_objective_aggregation entropy_coef use_adaptive_entropy off_policy_mask_threshold "
             "cast_lm_head_to_fp32",
             "These variants of GRPO are not implemented.", "sum_then_normalize", "0", "0.0", "false"),
    Rule(Outcome.REFUSED, ("delta",),
         "Two-sided clipping is not implemented. With one update per batch, the key has no effect.", conversions.delta),
    _refused("sync_ref_model", "The reference model is fixed.", "false"),
    _refused("center_rewards_coefficient", "The reward loss has no centering term.", "0"),
    _refused("metric_for_best_model greater_is_better", "The best model is the one with the lowest eval loss.",
             "loss", "eval_loss", "false"),
    _refused("ignore_data_skip", "A resumed run continues with the next examples, which takes no time.", "false"),
    _refused("ref_model_init_kwargs teacher_model_init_kwargs",
             "Give dtype and the other model keys at the top level."),
    _refused("accelerator_config", "The launcher and the DeepSpeed JSON set up the ranks."),
    _refused("hub_token", "A token would be stored with the run's options. Set HF_TOKEN in the environment."),
    _refused("env", "Set the variables in the shell, so that the launcher sees them too."),
)
# fmt: on
KEYS = tuple(dict.fromkeys(itertools.chain.from_iterable(rule.keys for rule in RULES)))
"""Every key of the table, in its order."""
