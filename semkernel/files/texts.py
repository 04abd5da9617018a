"""Which of a table's columns are shown to the model, and each row as a text or a record."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from semkernel.engine.records import Record
from semkernel.errors import InputError
from semkernel.files.table import TEXT_COLUMNS, NoValue, ReadOptions, Row, Table, as_text, listed


class Texts:
    """A table's rows as texts, to iterate over. A row that cannot be read gives an empty one.

    Attributes:
        columns: each field's place in the table. A field keeps the name that it was asked for by,
            so that the case of a header does not sway the model.
        unfilled: the template's fields that no column is named after, where a saved classifier
            has always shown them as they are written.
    """

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self._table, layout = table, options.layout
        wanted = [*layout.named, *(name for name in layout.if_present if name != "text")]
        self.columns = {
            name: table.find(name, (), "--template") for name in wanted if table.matching(name, ())
        }
        self.unfilled = [name for name in layout.named if name not in self.columns]
        needs_all = not layout.has_text or layout.fitted_to in (None, "records")
        if self.unfilled and (needs_all or "label" in self.unfilled):
            raise InputError(
                f"{table.name} has no column for the template's {{{self.unfilled[0]}}}, only "
                f"{listed(table.columns)}"
            )
        shown = self._shown(self._wanted(options)) if layout.has_text else {}
        self._are_records = bool(wanted) or len(shown) > 1
        self._shown_names = tuple(shown)
        self.columns |= shown

    def __iter__(self) -> Iterator[str]:
        return ("" if self.problem(row) else self.of(row.cells) for row in self._table.rows())

    def problems(self) -> Iterator[str | None]:
        return map(self.problem, self._table.rows())

    def problem(self, row: Row) -> str | None:
        """Says why a row's text cannot be read, if it cannot."""
        has_no_value = any(isinstance(row.cells[at], NoValue) for at in self.columns.values())
        return row.problem or ("an error, or a formula with no value" if has_no_value else None)

    def of(self, cells: Sequence[Any]) -> str:
        fields = {name: as_text(cells[at]) for name, at in self.columns.items()}
        return Record.of(fields, self._shown_names) if self._are_records else fields.popitem()[1]

    def under_their_column(self, texts: list[str]) -> list[str]:
        """Makes records of a lone column's texts, so that what learns from them keeps its name."""
        if self._table.format == "txt" or self._are_records:
            return texts
        [name] = (self._table.columns[at] for at in self.columns.values())
        if re.fullmatch(r"column_\d+", name):  # no name, but a place in a file without a header
            return texts
        return [Record.of({name: text}, [name]) for text in texts]

    def _wanted(self, options: ReadOptions) -> Sequence[str] | None:
        """Names the columns for `{text}`. A fitted classifier keeps to its own."""
        table, given, layout = self._table, options.text_column, options.layout
        if layout.fitted_to in (None, "either"):
            return given or layout.columns
        fitted = layout.columns or ()
        has_them = bool(fitted) and all(table.matching(name, ()) for name in fitted)
        if not has_them and (not fitted or layout.is_one_text) and len(given or ()) < 2:
            return given  # the model is never shown a lone column's name

        def places(names: Sequence[str]) -> set[int]:
            return {table.find(name, (), "--text-column") for name in names}

        if not has_them or (given and places(given) != places(fitted)):
            raise InputError(
                f"the classifier was fitted on {listed(fitted) or 'one column'}, and not on "
                f"{listed(given or table.columns)}; give it the same, or fit it again"
            )
        return fitted

    def _shown(self, wanted: Sequence[str] | None) -> dict[str, int]:
        table = self._table
        if wanted:
            names = {table.find(name, (), "--text-column"): name for name in wanted}
            return {table.columns[at] if n.isdecimal() else n: at for at, n in names.items()}
        is_alone = len(table.columns) == 1 and not table.header_row
        at = 0 if is_alone else table.find(None, TEXT_COLUMNS, "--text-column")
        cells = (row.cells[at] for row in table.rows() if not row.problem)
        if isinstance(next(filter(as_text, cells), None), (list, dict)):
            raise InputError(
                f"{table.name} has lists or objects under {table.columns[at]!r}; "
                "to classify them as JSON, name that column with --text-column"
            )
        return {"text": at}
