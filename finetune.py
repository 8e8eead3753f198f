"""The script that `deepspeed` or `torchrun` launches. `python finetune.py --help` lists the flags."""

from zerotune.cli import main

if __name__ == "__main__":
    main()
