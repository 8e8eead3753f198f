"""Prints docs/options.md from the options' declarations."""

from zerotune import objectives
from zerotune.options.fields import OnResume, choices, default_text, rules
from zerotune.settings.schema import all_sections

_OPENING = """# Options

<!-- `make options` writes this page from the options' declarations. -->

Each option is a flag, a key in a `--config FILE.yaml`, and a keyword of `zerotune.train`. A flag overrides the YAML
file, which overrides the [DeepSpeed JSON](deepspeed.md), which overrides the default. A switch is turned off with
`false`, as in `--no_shuffle false`. `--lr` is short for `--learning_rate`. The `--local_rank` and `--deepspeed` flags
that launchers add are accepted. An option that belongs to certain objectives names them in brackets.

The default learning rates are {rates}.

A [resumed run](checkpoints.md#resuming) keeps the value of each option that its command leaves out, except those marked
"per start".

| On resume | Meaning |
| --- | --- |"""


def _word(on_resume: OnResume) -> str:
    return on_resume.name.lower().replace("_", " ")


def page() -> str:
    """The whole page, as Markdown."""
    registered = objectives.REGISTERED.items()
    rates = ", ".join(f"{kind(kind.Options()).needs.learning_rate:g} for {name}" for name, kind in registered)
    lines = [_OPENING.format(rates=rates), *(f"| {_word(rule)} | {rule.value} |" for rule in OnResume), ""]
    for section in all_sections():
        lines += [f"## {section.__name__}\n", "| Flag | Default | On resume | Meaning |", "| --- | --- | --- | --- |"]
        for name, field in section.model_fields.items():
            among = (
                f" One of {', '.join(choices(field))}." if choices(field) and name != "gradient_checkpointing" else ""
            )
            on_resume = _word(rules(field).on_resume)
            lines.append(f"| `--{name}` | {default_text(field)} | {on_resume} | {field.description}{among} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
