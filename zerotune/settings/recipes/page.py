"""Prints docs/migrating.md from the table of recipe keys."""

import re
from collections.abc import Iterable

from zerotune.settings.recipes.counterparts import BY_TRAINER
from zerotune.settings.recipes.table import KEYS, RULES, Outcome, Rule
from zerotune.settings.schema import all_fields

_OPENING = """# Migrating from other trainers

<!-- `make options` writes this page from zerotune/settings/recipes. -->

## From TRL, Trainer or the alignment handbook

Their flags and YAML files run as they are. In place of `trl sft --config recipe.yaml`, run:

```bash
deepspeed --module zerotune sft --config recipe.yaml
```

`dpo`, `kto`, `reward`, `grpo`, `distillation`, `orpo` and `simpo` work like `sft`. Without that word, the data chooses
the objective, and pairs choose DPO. `zerotune plan` takes the same file, and lists the run's notices before you rent a
GPU.

A recipe is recognized by `model_name_or_path` or `per_device_train_batch_size`. What it leaves out then has TRL's
default: a linear schedule, no warm-up, no weight decay, 8 examples per device and a `max_length` of 1,024. With
`use_peft`, LoRA has rank 16, alpha 32, dropout 0.05 and peft's default targets. The examples come in Trainer's order,
and the warm-up starts at a learning rate of 0. GRPO and distillation have no limit on a prompt's length, and leave out
an epoch's last, smaller step. A reward model's long pairs are dropped. You can mix in zerotune's own options. If two
keys set the same thing, the later one wins, and flags come after the file.

Keys such as `learning_rate`, `max_steps`, `beta` and `gradient_checkpointing` are [options](options.md) here too.
In place of a `formatting_func`, use `--preprocessor FILE.py:FUNCTION`.

Results can differ from TRL's for these reasons, and the run names those that apply to it:

- In a conversation, only the assistant's turns are learned, each [after its serving prompt](chats.md) and up to its
  end-of-turn token. A newline that the template adds after that token is masked.
- A long document is split and not truncated, and a row with nothing to learn is dropped. A different number of
  examples gives a different order and number of steps.
- KTO's KL baseline uses a fixed partner for each row, and an MoE's router loss is computed per example. In TRL, both
  depend on which rows share a micro-batch.
- New weights, dropout masks and sampled completions are other random draws.
"""
_INTRODUCTIONS = {
    Outcome.NO_EFFECT: "They do not change the result, and one notice lists them all.",
    Outcome.REFUSED: "A value that asks for what zerotune does anyway is accepted.",
}
_OTHERS = """## From Axolotl or LLaMA-Factory

Their own keys are refused, and the error names the counterpart. The keys that they share with Trainer work as above.
"""
_DEMO = """## From the DeepSpeedExamples fine-tuning demo

The demo's command lines run unchanged with `finetune.py` as the script. Its JSON configs
[work as they are](deepspeed.md), unless they select Muon, ZenFlow or SuperOffload. The differences are:

- Rows are packed, not padded to `--max_length`.
- `--max_steps`, `--eval_steps`, `--checkpoint_steps` and the benchmark flags always count optimizer steps.
- `--batch_size` is the global batch size, and a JSON's micro-batch size is only an upper limit.
- `final/` contains the whole model.
"""


def _as_code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _row(rule: Rule) -> str:
    # The meanings also serve as messages, so some name a flag without backticks.
    meaning = re.sub(r"(?<!`)--\w+(?: FILE\S+)?", r"`\g<0>`", rule.meaning)
    if rule.harmless and rule.outcome == Outcome.REFUSED:
        meaning += f" Accepted: {_as_code(rule.harmless)}."
    return f"| {_as_code(rule.keys)} | {meaning} |"


def _counterpart(words: str) -> str:
    names = {*all_fields(), *KEYS}

    def as_code_if_known(word: re.Match[str]) -> str:
        return f"`{word[0]}`" if word[0] in names else word[0]

    # Further into a sentence, a word without an underscore is plain English even if it is also an option's name.
    return re.sub(r"^\w+|\w+_\w+", as_code_if_known, words)


def page() -> str:
    """The whole page, as Markdown."""
    blocks = [_OPENING]
    for outcome in Outcome:
        rows = [_row(rule) for rule in RULES if rule.outcome == outcome]
        blocks.append(f"### {outcome.value}\n")
        if outcome in _INTRODUCTIONS:
            blocks.append(f"{_INTRODUCTIONS[outcome]}\n")
        blocks.append("\n".join(["| Keys | In zerotune |", "| --- | --- |", *rows, ""]))
    blocks.append(_OTHERS)
    for trainer, table in BY_TRAINER.items():
        rows = [f"| {_as_code(keys.split())} | {_counterpart(ours)} |" for keys, ours in table.items()]
        blocks.append("\n".join([f"| {trainer} | zerotune |", "| --- | --- |", *rows, ""]))
    return "\n".join([*blocks, _DEMO])


if __name__ == "__main__":
    print(page(), end="")
