"""Choose a format from a file's columns, or say what is unclear about them."""

import copy
import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from . import FORMATS, TIERS, pairs
from .fields import TEMPLATE_KWARGS, BadRow, Format, Row

_MOST_LISTED = 30


class UnclearColumns(ValueError):
    """The columns fit no format, or more than one. The message names the flag that settles it."""


@functools.lru_cache(maxsize=4096)
def tidy(column: str) -> str:
    """A column's name in lower case with underscores, as formats spell it."""
    return "_".join(column.lower().replace("-", " ").split())


def listed(columns: Sequence[str]) -> str:
    """The columns' names for a message. A file that is laid out in an unknown way may seem to have thousands."""
    more = f" and {len(columns) - _MOST_LISTED:,} more" if len(columns) > _MOST_LISTED else ""
    return ", ".join(f"{name:.40}" for name in columns[:_MOST_LISTED]) + more or "(none)"


@dataclass(frozen=True)
class Converter:
    """A format, and the column that each of its fields comes from."""

    format: Format
    fields: Mapping[str, str]
    """The format's name for each column, by the column's `tidy` name."""
    hidden: frozenset[str]
    """The `tidy` names of the columns that the user has settled, although nothing reads them."""

    def __call__(self, row: Row) -> Row | list[Row]:
        """The row in one of the standard shapes, or several examples in them."""
        renamed = {self.fields[name]: value for key, value in row.items() if (name := tidy(key)) in self.fields}
        try:
            converted, kwargs = self.format.convert(renamed), {TEMPLATE_KWARGS: renamed.get(TEMPLATE_KWARGS)}
            return [example | kwargs for example in converted] if isinstance(converted, list) else converted | kwargs
        except BadRow as error:
            raise self.in_their_words(error) from None

    def in_their_words(self, error: BadRow) -> BadRow:
        """Name the field as the file does."""
        theirs = {ours: column for column, ours in self.fields.items()}
        theirs.setdefault("completion", theirs.get("output", "completion"))
        message = str(error)
        ours = next((name for name in theirs if message.startswith(f"field '{name}'")), None)
        if ours == "rating":
            message += f" (to ignore it, pass --columns {shlex.quote(theirs[ours])}=)"
        return BadRow(message.replace(ours, theirs[ours], 1)) if ours else error


def _matches(format: Format, columns: Mapping[str, str]) -> dict[str, list[str]]:
    """For each field of the format, the columns that could fill it."""
    return {name: [column for column in spellings if column in columns] for name, spellings in format.spellings.items()}


def _choose(columns: Mapping[str, str], named: set[str], found: str, data_version: int) -> Format:
    fitting = [
        (tier, format, {column for found in matches.values() for column in found})
        for tier, formats in enumerate(TIERS)
        for format in formats
        if (matches := _matches(format, columns)) and all(matches[name] for name in format.required)
        if format.accepts(columns) and format.since <= data_version
    ]
    fitting = [fit for fit in fitting if named <= fit[2]] or fitting  # What --columns names is meant to be used.
    if not fitting:
        # Nothing tells which column is the answer, and a guess could train the model on the questions.
        raise UnclearColumns(
            f"no known format has the columns {found}. Say which is which, as in --columns prompt=YOUR_PROMPT "
            "completion=YOUR_ANSWER (or chosen=, rejected=, label=, rating=, messages=, text=), "
            "or pass --preprocessor FILE.py:FUNCTION"
        )
    rivals = [(format, used) for tier, format, used in fitting if tier == fitting[0][0]]
    # A format that has two columns for one field explains them no better than one that has a field for each.
    rivals = [fit for fit in rivals if all(len(found) < 2 for found in _matches(fit[0], columns).values())] or rivals
    for format, used in rivals:
        if all(used >= others for _, others in rivals):
            return format
    ways = " or ".join(f"--preprocessor {format.name}" for format, _ in rivals)
    raise UnclearColumns(
        f"the columns {found} fit more than one format. Choose with {ways}, or with --columns OURS=THEIRS"
    )


def detect(header: Sequence[str], renames: Mapping[str, str], name: str, data_version: int) -> Converter:
    """The converter for a file with these columns. `renames` maps our names to the file's, or to "" to hide one."""
    found = listed(header)
    present = list(dict.fromkeys(map(tidy, header)))
    named = {ours: tidy(theirs) for ours, theirs in renames.items() if tidy(theirs) in present and theirs}
    hidden = {*named.values(), *(ours for ours, theirs in renames.items() if not theirs)}
    if named.keys() & {"completion", "output"} and data_version > 1:  # The user has picked one of the answers.
        hidden |= {"rejected", *pairs.MORE_SIDES["rejected"]}
    columns = {column: column for column in present if column not in hidden} | named
    format = _choose(columns, set(named), found, data_version) if name == "auto" else FORMATS[name]
    format = replace(format, convert=copy.deepcopy(format.convert)) if format.has_memory else format

    fields = (
        {columns.get(TEMPLATE_KWARGS, TEMPLATE_KWARGS): TEMPLATE_KWARGS} if renames.get(TEMPLATE_KWARGS) != "" else {}
    )
    for ours, candidates in _matches(format, columns).items():
        candidates = [column for column in candidates if column in named] or candidates
        if len(candidates) > 1:
            ways = " or ".join(f"--columns {ours}={columns[column]}" for column in candidates)
            both = (
                " To use two in the prompt, pass --columns instruction=... input=... output=..."
                if ours == "prompt"
                else ""
            )
            raise UnclearColumns(
                f"of the columns {found}, more than one could be the {ours}. Choose with {ways}.{both}"
            )
        if candidates:
            fields[columns[candidates[0]]] = ours
        elif ours in format.required:
            raise UnclearColumns(
                f"the {format.name} format needs a column '{ours}', and the columns are {found}. "
                f"Name it with --columns {ours}=YOUR_COLUMN"
            )
        elif ours not in hidden and ours not in present:
            fields[ours] = ours  # An optional field may first appear far down a JSON file.
    return Converter(format, fields, frozenset(hidden))
