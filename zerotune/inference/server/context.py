"""Check that a server takes the run's longest sequence, and say how it gets the run's RoPE scaling."""

import json
import shlex
from dataclasses import replace

from zerotune import console
from zerotune.engine.build import ModelSetup
from zerotune.errors import UserError
from zerotune.inference.server.dialect import Dialect
from zerotune.model.loading.load import load_config, positions, rope_overrides


def scaling_advice(dialect: Dialect, setup: ModelSetup) -> str:
    """A sentence to append to a message, or nothing if the model's own config.json has the run's RoPE settings."""
    overrides = rope_overrides(setup.spec)
    if not overrides:
        return ""
    if not dialect.config_flag:
        return " It must serve an export that has the run's RoPE scaling in its config."
    if setup.config.get_text_config() is not setup.config:
        overrides = {"text_config": overrides}
    return (
        f" It must be started with the run's RoPE scaling: {dialect.config_flag} {shlex.quote(json.dumps(overrides))}"
    )


def check_context(dialect: Dialect, setup: ModelSetup, longest: int) -> None:
    """A server does not report its RoPE settings. A context beyond the model's own is the only sign of a scaling."""
    context = dialect.base.max_model_len
    advice = scaling_advice(dialect, setup)
    if context and context < longest:
        raise UserError(
            f"{dialect} takes {context:,} tokens, and a prompt with its completion may have "
            f"{longest:,}. Raise its {dialect.context_flag}, or lower --max_completion_length.{advice}"
        )
    if not advice:
        return
    own_context = positions(load_config(replace(setup.spec, rope_scaling=None, stored_lora=None)))
    if not (context and own_context and context > own_context):
        console.notice(f"{dialect} shows no sign of a RoPE scaling, and short prompts may not reveal that.{advice}")
