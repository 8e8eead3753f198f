"""`bench.peer` with Unsloth, which must patch transformers and TRL before anything else imports them."""

import importlib

if __name__ == "__main__":
    importlib.import_module("unsloth")
    importlib.import_module("bench.peer").main()
