"""Axolotl's and LLaMA-Factory's keys. They are not accepted, but the error says what takes their place."""

_ALWAYS = "not needed, because that is always on"
_AUTOMATIC = "not needed, because it is chosen automatically"
_OWN_PROCESSOR = "not needed, because the model's own processor prepares the images"
_FROZEN_TOWER = "train_vision, the opposite. Without it, the vision tower and its projector are both frozen"
_SEQUENCE_PARALLEL = (
    "sequence_parallel, which is auto by default. It does not divide the global batch size as theirs does, so state "
    "that as batch_size"
)

# Keys that have the same counterpart share an entry, with spaces between them.
BY_TRAINER = {
    "Axolotl": {
        "base_model": "model_name",
        "revision_of_model": "model_revision",
        "tokenizer_config": "tokenizer_name",
        "model_type tokenizer_type": _AUTOMATIC,
        "sequence_len": "max_length",
        "overrides_of_model_config model_config": "rope_scaling, with the same value and any max_position_embeddings",
        "context_parallel_size sequence_parallel_degree": _SEQUENCE_PARALLEL,
        "tiled_mlp tiled_mlp_num_shards": "not needed, because the memory plan chooses how a long sequence fits",
        "micro_batch_size": "per_device_train_batch_size",
        "num_epochs": "num_train_epochs",
        "val_set_size": "eval_fraction, or eval_rows for a number of rows",
        "test_datasets": "eval_dataset",
        "dataset_prepared_path": "not needed, because tokens are cached automatically",
        "adapter": "lora_r, with load_in_4bit for QLoRA",
        "lora_model_dir": "load_lora_from",
        "lora_target_linear": "lora_targets: all-linear",
        "peft_use_rslora": "use_rslora",
        "sample_packing eval_sample_packing pad_to_sequence_len": "not needed, because examples are always packed",
        "flash_attention sdp_attention xformers_attention": "attention",
        "train_on_inputs": "not needed, because prompts are never in the loss",
        "chat_template_jinja": "chat_template",
        "tokens": "special_tokens",
        "eot_tokens": "stop_tokens",
        "rl": "objective, and loss for a variant of DPO",
        "rl_beta dpo_beta": "beta",
        "evals_per_epoch": "eval_epochs or eval_steps",
        "saves_per_epoch": "checkpoint_epochs or checkpoint_steps",
        "auto_resume_from_checkpoints": _ALWAYS,
        "unfrozen_parameters": "trainable",
        "cosine_min_lr_ratio": "min_lr, which is a learning rate and not a ratio",
        "wandb_log_model wandb_watch": "not available, because W&B gets only the options, metrics and samples",
        "use_tensorboard use_mlflow": "report_to",
        "processor_type processor_config skip_prepare_dataset image_resize_algorithm": _OWN_PROCESSOR,
        "image_size": "max_pixels, which limits the area and keeps the aspect ratio",
        "freeze_mm_modules": _FROZEN_TOWER,
    },
    "LLaMA-Factory": {
        "stage": "objective",
        "finetuning_type": "use_peft: true for LoRA, or trainable to freeze some weights",
        "lora_rank": "lora_r, with use_peft: true",
        "lora_target": "lora_targets, where all is spelled all-linear",
        "additional_target": "modules_to_save",
        "adapter_name_or_path": "load_lora_from",
        "quantization_bit": "load_in_4bit",
        "dataset dataset_dir": "dataset_name, with the path of the file itself",
        "template": "chat_template, if the model's own is not the right one",
        "cutoff_len": "max_length",
        "max_samples": "max_examples, or SOURCE::limit=N for each source",
        "val_size": "eval_fraction, or eval_rows for a number of rows",
        "train_on_prompt": "not needed, because prompts are never in the loss",
        "mask_history": 'a "weight": 0 on the turns to leave out',
        "neat_packing": _ALWAYS,
        "flash_attn": "attention",
        "enable_liger_kernel": "kernels",
        "pref_beta": "beta",
        "pref_loss": "loss",
        "pref_ftx": "sft_weight",
        "freeze_vision_tower freeze_multi_modal_projector": _FROZEN_TOWER,
        "freeze_language_model": "train_vision, with a --trainable that matches only the tower's weights",
        "image_max_pixels image_resolution": "max_pixels",
        "image_min_pixels": _OWN_PROCESSOR,
        "media_dir image_dir": "image_root",
        "video_max_pixels video_min_pixels video_fps video_maxlen audio_sampling_rate use_audio_in_video": (
            "not available, because only text and images can be trained on"
        ),
        "plot_loss": "the command `zerotune report`",
    },
}


def _by_key() -> dict[str, tuple[str, str]]:
    counterparts = {}
    for trainer, table in BY_TRAINER.items():
        for keys, ours in table.items():
            for key in keys.split():
                counterparts[key] = (trainer, ours)
    return counterparts


COUNTERPARTS = _by_key()
"""For each key, the trainer that it belongs to and what takes its place here."""
