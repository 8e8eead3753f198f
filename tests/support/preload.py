"""Imported once by the fork server, so that a rank starts in milliseconds."""

import gc
import importlib
import os

from zerotune import console

os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
console.quiet_libraries()
for name in (
    "deepspeed",
    "peft",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.module_inject.auto_ep",
    "deepspeed.module_inject.auto_ep_layer",
    "pandas",
    "bitsandbytes",
    "zerotune.training.run",
    "zerotune.cli",
    "transformers.models.llama.modeling_llama",
    "matplotlib.backends.backend_svg",
):
    importlib.import_module(name)
importlib.import_module("matplotlib.font_manager").findfont("sans")
# The first call builds a table of a thousand regular expressions, which would take a quarter of a tiny run.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
