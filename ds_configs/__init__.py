"""The shipped DeepSpeed configs. `--deepspeed_config NAME` finds NAME.json here."""
