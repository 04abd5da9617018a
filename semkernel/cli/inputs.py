"""Opening a command's files. What was chosen in reading one may be wrong, so it is said."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from semkernel.cli import terminal
from semkernel.errors import InputError
from semkernel.files import decoding, formats
from semkernel.files.answers import Answered, Matched
from semkernel.files.table import ReadOptions, Table, chosen
from semkernel.files.texts import Texts
from semkernel.scoring.labels import LabelSet


@contextlib.contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    """Opens a table, and says how it is being read."""
    with formats.open_table(path, options) as table:
        say_reading(table.name, table.encoding, [*table.notes, *_text_source(table, options)])
        yield table


def match_answers(
    answered: Answered, labels: LabelSet, n_rows: int, multi_label: bool = False
) -> Matched:
    """Finds each answer among the labels, and says how many rows are left out."""
    matched = answered.matched(labels, multi_label)
    if left_out := n_rows - len(matched.rows):
        markers = ", ".join(f"{answer!r} in {n:,}" for answer, n in matched.gaps.items())
        hint = f" ({markers}; if that is a label, give it in --labels)" * bool(markers)
        terminal.say(f"{left_out:,} of {n_rows:,} rows lack a text or an answer{hint}")
    return matched


def _text_source(table: Table, options: ReadOptions) -> list[str]:
    if table.format == "txt":
        return ["each line is a text"]
    try:
        texts = Texts(table, options)
    except InputError:  # the command says so, if it needs texts
        return []
    columns = list(dict.fromkeys(texts.columns.values()))
    others = [name for at, name in enumerate(table.columns) if at not in columns]
    unfilled = [f"no column fills {{{name}}}, so it stays as written" for name in texts.unfilled]
    return [f"texts from {chosen([table.columns[at] for at in columns], others)}", *unfilled]


def say_reading(name: str, encoding: str | None, notes: Sequence[str] = ()) -> None:
    how = "" if encoding in (None, decoding.UTF_8) else f" as {encoding}"
    if how or notes:
        terminal.say(f"Reading {name}{how}" + f": {'; '.join(notes)}" * bool(notes))
