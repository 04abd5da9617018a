"""`semkernel evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from semkernel._utils import extras
from semkernel._utils.atomic import replacing
from semkernel.cli import terminal
from semkernel.cli.inputs import match_answers, open_table
from semkernel.cli.options import AnswerColumn, ClassifierOptions, File, FileOptions, Overwrite
from semkernel.cli.outputs import check_output
from semkernel.cli.setup import Setup
from semkernel.errors import InputError
from semkernel.files.answers import read_answers
from semkernel.files.table import TEXT_COLUMNS, ReadOptions, Table
from semkernel.scoring.labels import LabelSet

if TYPE_CHECKING:
    from semkernel.evaluation.comparison import Comparison


def evaluate(
    file: File,
    *,
    report: Annotated[
        Path | None, typer.Option("--report", "-o", help="The HTML report to write.")
    ] = None,
    json_output: Annotated[
        Path | None, typer.Option("--json", help="Where to write the figures; - for stdout.")
    ] = None,
    label_column: AnswerColumn = None,
    share_column: Annotated[
        str | None,
        typer.Option(help="The share of raters who chose one class; by default 'rater_share'."),
    ] = None,
    unseen: Annotated[
        bool,
        typer.Option("--unseen", help="A classifier from elsewhere has seen none of the rows."),
    ] = False,
    bins: Annotated[int, typer.Option(help="For ECE and the diagram.", min=1, max=1000)] = 15,
    resamples: Annotated[int, typer.Option(help="For the intervals.", min=10)] = 200,
    overwrite: Overwrite = False,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Compare the methods on a file with answers.

    If the file has p_<label> columns and no model is named, those probabilities are evaluated.
    """
    to_stdout = str(json_output) == "-"
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html, got {report}; --json writes JSON")
    if report:
        extras.require("report", "the HTML report")
    if options.method or options.min_confidence is not None:
        raise InputError("evaluate compares every method on every row: leave that option out")
    setup = Setup(options)
    if setup.multi_label:
        raise InputError("evaluate takes one label for each text")
    for output in filter(None, (report, None if to_stdout else json_output)):
        check_output(output, [file, *setup.files], overwrite)

    with open_table(file, read := reading.for_reading(setup.layout)) as table:
        from semkernel.files import scores

        names_a_model = options.model or options.classifier or options.server or options.task
        columns = {} if names_a_model else scores.probability_columns(table)
        # Ready-made probabilities need no texts, but copies of one must be told.
        needs_text = not columns or _has_texts(table, read)
        answered = read_answers(table, read, label_column, needs_text=needs_text)
        if not columns:
            setup.settle_labels(answered.labels())
        labels = LabelSet(columns.keys()) if columns else setup.labels
        rows, texts, y, _ = match_answers(answered, labels, table.n_rows)
        shares = scores.rater_shares(table, share_column, rows)
        given = scores.numbers(table, list(columns.values()), rows)

    from semkernel.evaluation import methods
    from semkernel.evaluation.comparison import Comparison

    methods.check_size(texts, y)
    if columns:
        scored = methods.from_probabilities(given, texts, y, rows)
    else:
        classifier = setup.load()
        with terminal.progress_of_learning(len(y)) as (advance, step):
            scored = methods.from_classifier(classifier, texts, y, advance, step, unseen)
    if left_out := len(rows) - len(scored.rows):
        terminal.say(
            f"{left_out:,} of {table.n_rows:,} rows left out: without probabilities, "
            "used to fit or train the classifier, or among its examples"
        )
    title = Path(table.name).name + ("" if columns else f", {setup.model}")
    shown = None if columns else texts
    comparison = Comparison(
        title, labels.names, scored, shown, shares, places=rows, bins=bins, resamples=resamples
    )

    figures = json.dumps(comparison.to_dict(), indent=1, allow_nan=False)
    print(figures) if to_stdout else _show(comparison)
    if json_output and not to_stdout:
        _save(json_output, figures + "\n")
    if report:
        from semkernel.evaluation.report import render

        _save(report, render(comparison))


def _has_texts(table: Table, options: ReadOptions) -> bool:
    return bool(options.text_column) or len(table.matching(None, TEXT_COLUMNS)) == 1


def _show(comparison: "Comparison") -> None:
    terminal.show_table(["", *comparison.probs], comparison.table())
    print(f"\n{terminal.printable(comparison.caption)}")


def _save(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    terminal.say(f"Wrote {path}")
