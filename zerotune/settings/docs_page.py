"""Prints docs/options.md from the options' declarations."""

from collections import Counter

from pydantic.fields import FieldInfo

from zerotune import objectives
from zerotune.options.fields import OnResume, choices, default_text, least_number, rules
from zerotune.settings.schema import all_sections

_OPENING = """# Options

<!-- `make options` writes this page from the options' declarations. -->

Each option is a flag, a key in a `--config FILE.yaml`, and a keyword of `zerotune.train`. A flag overrides the YAML
file, which overrides the [DeepSpeed JSON](deepspeed.md), which overrides the default. A switch is turned off with
`false`, as in `--no_shuffle false`. `--lr` is short for `--learning_rate`. The `--local_rank` and `--deepspeed` flags
that launchers add are accepted. An option that belongs to certain objectives names them in brackets.

The default learning rates are {rates}.

A [resumed run](checkpoints.md#resuming) keeps the value of each option that its command leaves out, except those that
are "per start". Each section gives its usual rule, and an option with another one ends with that rule in parentheses.

| On resume | Meaning |
| --- | --- |"""


def _word(on_resume: OnResume) -> str:
    return on_resume.name.lower().replace("_", " ")


def _row(name: str, field: FieldInfo, usual: OnResume) -> str:
    meaning = f"{field.description}"
    # The help of an option that also takes a number explains its words.
    if choices(field) and least_number(field) is None:
        meaning += f" One of {', '.join(choices(field))}."
    if rules(field).on_resume != usual:
        meaning += f" ({_word(rules(field).on_resume)})"
    return f"| `--{name}` | {default_text(field)} | {meaning} |"


def page() -> str:
    """The whole page, as Markdown."""
    rates = []
    for name, kind in objectives.REGISTERED.items():
        needs = kind(kind.Options()).needs
        rates.append(f"{needs.learning_rate:g} for {name}")
    lines = [_OPENING.format(rates=", ".join(rates))]
    for rule in OnResume:
        lines.append(f"| {_word(rule)} | {rule.value} |")
    lines.append("")
    for section in all_sections():
        counts = Counter(rules(field).on_resume for field in section.model_fields.values())
        usual = max(counts, key=counts.__getitem__)
        lines += [f"## {section.__name__}\n", f"On resume: {_word(usual)}.\n"]
        lines += ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for name, field in section.model_fields.items():
            lines.append(_row(name, field, usual))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
