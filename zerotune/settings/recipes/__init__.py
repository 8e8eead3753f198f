"""The keys of TRL, transformers' Trainer and the alignment handbook, translated into zerotune's options."""
