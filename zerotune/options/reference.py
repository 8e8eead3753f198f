"""Prints docs/options.md from the schema."""

from zerotune.options.flags import choices, default_text
from zerotune.options.schema import SECTIONS

_OPENING = """# Options

<!-- Written by `make options` from zerotune/options/schema.py. -->

Each option is a flag, a key in a `--config FILE.yaml`, and a keyword of `zerotune.train`. A flag beats the YAML, which
beats the [DeepSpeed JSON](deepspeed.md), which beats a default. A switch is turned off again with `false`, as in
`--no_shuffle false`. `--lr` is short for `--learning_rate`. Launchers' `--local_rank` and `--deepspeed` pass.
"""


def page() -> str:
    lines = [_OPENING]
    for section in SECTIONS:
        lines += [f"## {section.__name__}\n", "| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for name, field in section.model_fields.items():
            among = (
                f" One of {', '.join(choices(field))}." if choices(field) and name != "gradient_checkpointing" else ""
            )
            lines.append(f"| `--{name}` | {default_text(field)} | {field.description}{among} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
