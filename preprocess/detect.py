"""Choose a format from a file's columns, or say what is unclear about them."""

import copy
import functools
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import FORMATS, TIERS, pairs
from .fields import IMAGE_COLUMNS, REJECTED_IMAGES, TEMPLATE_KWARGS, BadRow, Format, Row

_MOST_LISTED = 30


class UnclearColumns(ValueError):
    """The columns fit no format, or more than one. The message names the flag that settles it."""


@functools.lru_cache(maxsize=4096)
def tidy(column: str) -> str:
    """A column's name in lower case with underscores, as formats spell it."""
    return "_".join(column.lower().replace("-", " ").split())


def listed(columns: Sequence[str]) -> str:
    """The columns' names for a message. A file that is laid out in an unknown way may seem to have thousands."""
    names = ", ".join(f"{name:.40}" for name in columns[:_MOST_LISTED])
    if len(columns) > _MOST_LISTED:
        names += f" and {len(columns) - _MOST_LISTED:,} more"
    return names or "(none)"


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
        renamed = {}
        for column, value in row.items():
            if field := self.fields.get(tidy(column)):
                renamed[field] = value
        try:
            converted = self.format.convert(renamed)
        except BadRow as error:
            raise self.in_their_words(error) from None
        template_kwargs = {TEMPLATE_KWARGS: renamed.get(TEMPLATE_KWARGS)}
        if isinstance(converted, list):
            return [example | template_kwargs for example in converted]
        return converted | template_kwargs

    def in_their_words(self, error: BadRow) -> BadRow:
        """Name the field as the file does."""
        theirs = {ours: column for column, ours in self.fields.items()}
        theirs.setdefault("completion", theirs.get("output", "completion"))
        message = str(error)
        ours = next((name for name in theirs if message.startswith(f"field '{name}'")), None)
        if ours is None:
            return error
        if ours == "rating":
            message += f" (to ignore it, pass --columns {shlex.quote(theirs[ours])}=)"
        return type(error)(message.replace(ours, theirs[ours], 1))


@dataclass(frozen=True)
class Header:
    """A file's columns, as `--columns` has renamed and hidden them. The names in the sets and maps are `tidy`."""

    written: Sequence[str]
    """The columns as the file spells them."""
    named: Mapping[str, str]
    """The column that the user has given to each of these fields."""
    ignored: frozenset[str]

    @classmethod
    def of(cls, columns: Sequence[str], renames: Mapping[str, str]) -> "Header":
        """`renames` maps our names to the file's, or to "" to ignore a column."""
        present = set(map(tidy, columns))
        named = {ours: tidy(theirs) for ours, theirs in renames.items() if theirs and tidy(theirs) in present}
        ignored = frozenset(ours for ours, theirs in renames.items() if not theirs)
        return cls(columns, named, ignored)

    @property
    def hidden(self) -> frozenset[str]:
        """The columns that no format may read under their own names."""
        return self.ignored.union(self.named.values())

    @functools.cached_property
    def visible(self) -> dict[str, str]:
        """The file's column for each name that a format can see."""
        columns = {column: column for column in map(tidy, self.written)}
        for column in self.hidden:
            columns.pop(column, None)
        return columns | dict(self.named)

    def candidates(self, format: Format) -> dict[str, list[str]]:
        """For each field of the format, the visible names that could fill it."""
        candidates = {}
        for field, spellings in format.spellings.items():
            candidates[field] = [name for name in spellings if name in self.visible]
        return candidates


class _Fit(NamedTuple):
    """A format that finds all the columns that it requires."""

    tier: int
    format: Format
    used: set[str]
    is_ambiguous: bool
    """Whether two columns could fill one field."""


def _fits(header: Header, among: Collection[str]) -> Iterator[_Fit]:
    for tier, formats in enumerate(TIERS):
        for format in formats:
            candidates = header.candidates(format)
            has_required = all(candidates[field] for field in format.required)
            if format.name in among and has_required and format.accepts(header.visible):
                used = set().union(*candidates.values())
                yield _Fit(tier, format, used, any(len(names) > 1 for names in candidates.values()))


def _choose(header: Header, among: Collection[str]) -> Format:
    fits = list(_fits(header, among))
    # What --columns names is meant to be used.
    named = header.named.keys() - {*IMAGE_COLUMNS, REJECTED_IMAGES}  # Images go with any format.
    fits = [fit for fit in fits if fit.used >= named] or fits
    if not fits:
        # Nothing tells which column is the answer, and a guess could train the model on the questions.
        raise UnclearColumns(
            f"no known format has the columns {listed(header.written)}. Say which is which, as in "
            "--columns prompt=YOUR_PROMPT completion=YOUR_ANSWER "
            "(or chosen=, rejected=, label=, rating=, messages=, text=), or pass --preprocessor FILE.py:FUNCTION"
        )
    rivals = [fit for fit in fits if fit.tier == fits[0].tier]
    # A format that has two columns for one field explains them no better than one that has a field for each.
    rivals = [fit for fit in rivals if not fit.is_ambiguous] or rivals
    for fit in rivals:
        if all(fit.used >= other.used for other in rivals):
            return fit.format
    ways = " or ".join(f"--preprocessor {fit.format.name}" for fit in rivals)
    raise UnclearColumns(
        f"the columns {listed(header.written)} fit more than one format. "
        f"Choose with {ways}, or with --columns OURS=THEIRS"
    )


def _ambiguous(header: Header, field: str, candidates: list[str]) -> UnclearColumns:
    ways = " or ".join(f"--columns {field}={header.visible[name]}" for name in candidates)
    message = f"of the columns {listed(header.written)}, more than one could be the {field}. Choose with {ways}."
    if field == "prompt":
        message += " To use two in the prompt, pass --columns instruction=... input=... output=..."
    return UnclearColumns(message)


def converter_for(header: Header, name: str, among: Collection[str]) -> Converter:
    """The converter of the format with this name. "auto" chooses one `among` these names."""
    format = _choose(header, among) if name == "auto" else FORMATS[name]
    if format.has_memory:
        format = replace(format, convert=copy.deepcopy(format.convert))

    fields = {}
    if TEMPLATE_KWARGS not in header.ignored:
        fields[header.visible.get(TEMPLATE_KWARGS, TEMPLATE_KWARGS)] = TEMPLATE_KWARGS
    for field, candidates in header.candidates(format).items():
        candidates = [name for name in candidates if name in header.named] or candidates
        if len(candidates) > 1:
            raise _ambiguous(header, field, candidates)
        if candidates:
            fields[header.visible[candidates[0]]] = field
        elif field in format.required:
            raise UnclearColumns(
                f"the {format.name} format needs a column '{field}', and the columns are {listed(header.written)}. "
                f"Name it with --columns {field}=YOUR_COLUMN"
            )
        elif field not in header.hidden:
            fields[field] = field  # An optional field may first appear far down a JSON file.
    return Converter(format, fields, header.hidden)


def detect(
    columns: Sequence[str], renames: Mapping[str, str], name: str = "auto", among: Collection[str] = FORMATS
) -> Converter:
    """The converter for a file with these columns. `Header.of` and `converter_for` describe the arguments."""
    header = Header.of(columns, renames)
    if "completion" in header.named or "output" in header.named:
        # The user has picked one of a pair's answers, so the other must not make the rows pairs again.
        header = replace(header, ignored=header.ignored | {"rejected", *pairs.MORE_SIDES["rejected"]})
    return converter_for(header, name, among)
