"""What is classified: strings, or records whose fields fill a prompt."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from semkernel.errors import InputError
from semkernel.scoring.labels import fold, plain

Text = str | Mapping[str, Any] | None
Form = Literal["strings", "records", "either"]
Texts = Iterable[Text] | Any  # or a DataFrame

# A record must have a field that is named like this. Other braces, such as {"label": "joy"} or
# {Price, net}, are only text, unless it happens to have a field of that very name.
FIELD = re.compile(r"""\{(\w[^{}":,|\n]*)\}""")
BRACES = re.compile(r"\{([^{}\s][^{}\n]*)\}")
_NARROW = {"float16", "float32"}
_ANSWER_NAMES = {"label", "labels", "target", "gold"}


class Record(str):
    """A row's fields. As a string it is all of them, so it compares and prints as a text does."""

    fields: dict[str, str]
    shown: tuple[str, ...]  # the fields that `{text}` holds

    @classmethod
    def of(cls, fields: Mapping[str, Any], shown: Iterable[str]) -> "Record":
        texts = {name: as_text(value) for name, value in fields.items()}
        record = cls(under_names(texts) if any(texts.values()) else "")
        record.fields, record.shown = texts, tuple(shown)
        return record


@dataclass(frozen=True)
class Layout:
    """Which of a record's fields the prompts take."""

    named: tuple[str, ...] = ()  # by `{name}`
    if_present: tuple[str, ...] = ()  # "text", "question" and other braces
    has_text: bool = True
    columns: tuple[str, ...] | None = None  # what `{text}` holds; by default all the others
    fitted_to: Form | None = None  # a fitted classifier takes no other

    @classmethod
    def of(cls, written: Sequence[str], has_text: bool, columns: Any) -> "Layout":
        """Sorts what is `written` in braces into fields that must be there, and that may."""
        if columns is not None:
            columns = _checked_columns(columns)
            if unused := [name for name in columns if name not in written and not has_text]:
                raise InputError(f"the template has no {{{unused[0]}}} and no {{text}} to hold it")
        others = [name for name in written if name not in ("text", "question")]
        named = [name for name in others if FIELD.fullmatch(f"{{{name}}}")]
        named = named if named or has_text else others
        return cls(tuple(named), tuple(n for n in written if n not in named), has_text, columns)

    def texts(self, given: Texts) -> list[str]:
        """Turns rows into strings and `Record`s. Missing values become empty texts."""
        rows = list(rows_of(given))
        found = [self._text(row, f"texts[{position}]") for position, row in enumerate(rows)]
        for position, text in enumerate(found):
            if text and not self._is_as_fitted(text):
                fields = ", ".join((*self.named, *(self.columns or ()))) or "several fields"
                fitted = "strings" if self.fitted_to == "strings" else f"records with {fields}"
                kind = (
                    f"has {', '.join(text.fields)}" if isinstance(text, Record) else "is a string"
                )
                raise InputError(
                    f"the classifier was fitted on {fitted}, and texts[{position}] {kind}; give "
                    "it rows of the same form, or fit it again"
                )
        if any(text and not isinstance(text, Record) for text in found):
            if not self.has_text:
                fields = ", ".join(self.named + self.if_present)
                raise InputError(f"the template takes records with {fields}, and not strings")
            if "label" in self.named:
                raise InputError("{label} takes a record's field; for each label, set multi_label")
            if self.named and self.fitted_to is None:
                raise InputError(
                    f"strings cannot fill {{{self.named[0]}}}; give records, or if those braces "
                    "are only text, put a space after the first"
                )
        return found

    def text(self, given: Text) -> str:
        return self.texts([as_row(given)])[0]

    def learnt_from(self, texts: Sequence[str]) -> tuple["Layout", list[str]]:
        """Fixes the layout to that of some texts, and gives them with their fields in order."""
        records = [text for text in texts if text and isinstance(text, Record)]
        if not records:
            return replace(self, fitted_to="strings"), list(texts)
        widest = max((each.shown for each in records), key=len)
        learnt = replace(self, columns=widest or None, fitted_to="records")
        for position, text in enumerate(texts):
            shown = text.shown if isinstance(text, Record) else ()
            if text and set(shown) != set(widest) and not learnt.is_one_text:
                raise InputError(
                    f"a fit needs the same fields in every row, and texts[{position}] lacks "
                    f"{min(set(widest) - set(shown))!r}; give None for a missing value"
                )
        return learnt, learnt.texts(t.fields if t and isinstance(t, Record) else t for t in texts)

    @property
    def is_one_text(self) -> bool:
        """Whether it was fitted on a lone field, whose name the model was never shown."""
        return self.fitted_to == "records" and not self.named and len(self.columns or ()) == 1

    def _is_as_fitted(self, text: str) -> bool:
        is_lone = not isinstance(text, Record) or len(text.fields) == 1
        if self.fitted_to == "strings" or (self.is_one_text and is_lone):
            return is_lone
        is_record = isinstance(text, Record) and text.shown == (self.columns or text.shown)
        return is_record or self.fitted_to != "records"

    def _text(self, row: Any, where: str) -> str:
        if isinstance(row, Record):
            return row
        if not isinstance(row, Mapping):
            if not isinstance(plain(row), str) and not _is_missing(plain(row)):
                raise TypeError(f"{where} must be a string or a mapping, got {plain(row)!r}")
            return as_text(row)
        row = {str(name): value for name, value in row.items()}
        named = [*self.named, *(name for name in self.if_present if name in row and name != "text")]
        shown = self._shown([name for name in row if name not in named])
        if absent := [name for name in (*named, *shown) if name not in row]:
            raise InputError(f"{where} has no field {absent[0]!r}, only {list(row)}")
        return Record.of({name: row[name] for name in (*named, *shown)}, shown)

    def _shown(self, others: list[str]) -> Sequence[str]:
        """Chooses which of a record's remaining fields `{text}` holds."""
        if not self.has_text:
            return ()
        if self.columns is not None:
            return others if self.is_one_text and len(others) == 1 else self.columns
        if "text" in self.if_present and ("text" in others or not others):
            return ["text"]
        if answers := [name for name in others if fold(name) in _ANSWER_NAMES]:
            raise InputError(
                f"the model would be shown the field {answers[0]!r}, which looks like the answer; "
                "name the fields to show with columns="
            )
        return others


def rows_of(given: Any) -> Iterator[Any]:
    """Iterates over a list or a column, or over a table's rows as mappings."""
    if hasattr(given, "columns"):  # pandas, Polars and Arrow, without importing any
        names = list(getattr(given, "column_names", given.columns))
        if len(set(names)) < len(names):
            raise InputError(f"two columns have the same name, among {names}")
        # Column by column, or pandas would make floats of the integers beside them.
        cells = zip(*(_typed(given[name]) for name in names), strict=True)
        return (dict(zip(names, row, strict=True)) for row in cells)
    if isinstance(given, (str, bytes, Mapping, set)) or not isinstance(given, Iterable):
        kind = type(given).__name__
        raise TypeError(
            f"texts must be a list of strings or mappings, or a DataFrame, got a {kind}"
        )
    if getattr(given, "ndim", 1) != 1:
        raise TypeError("texts must be one column, or a table whose columns have names")
    return iter(given)


def as_row(given: Any) -> Any:
    """Turns a row of pandas, such as `frame.iloc[0]`, into a mapping."""
    return dict(zip(given.index, _typed(given), strict=True)) if hasattr(given, "iloc") else given


def index_of(given: Any) -> Any:
    """Gives the index of a Series or a DataFrame of pandas. A list's `index` is a method."""
    return None if callable(index := getattr(given, "index", None)) else index


def as_text(value: Any) -> str:
    """Writes a value as its user would print it, and a list or a mapping as JSON."""
    if _is_missing(value := plain(value)):
        return ""
    if isinstance(value, (list, tuple, Mapping)) or hasattr(value, "tolist"):
        value = json.dumps(value, ensure_ascii=False, default=_for_json)
    elif isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif not isinstance(value, str):  # pandas makes floats of integers that have a gap among them
        value = str(value).removesuffix(".0")
    # Half an emoji, as a cut in UTF-16 leaves it, would crash the tokenizer.
    text: str = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    # How a program happened to save the text must not sway the model.
    return text.replace("\r\n", "\n").replace("\xa0", " ").strip()


def under_names(fields: Mapping[str, str]) -> str:
    """Puts each field on a line after its name. A lone field needs none."""
    if len(fields) == 1:
        return next(iter(fields.values()))
    return "\n".join(f"{name.strip()}: {value}".rstrip() for name, value in fields.items())


def own_words(text: str) -> str:
    """Gives a text, or a record's values without the names of its fields."""
    return "\n".join(text.fields.values()) if isinstance(text, Record) else text


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(value, "ndim", 0):
        return list(value)
    return value if isinstance(value := plain(value), int | float | None) else str(value)


def _typed(column: Any) -> Any:
    """Keeps a float32's type, which pandas and Polars would widen to 0.10000000149."""
    return column.to_numpy() if str(getattr(column, "dtype", "")).lower() in _NARROW else column


def _checked_columns(columns: Any) -> tuple[str, ...]:
    if not isinstance(columns, Iterable) or isinstance(columns, (set, Mapping)):
        raise TypeError(f"columns must be a list of names, got {columns!r}")
    if not (names := [columns] if isinstance(columns, str) else list(map(str, columns))):
        raise InputError("columns is an empty list")
    return tuple(dict.fromkeys(names))
