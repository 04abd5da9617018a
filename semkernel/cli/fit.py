"""`semkernel fit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from semkernel.cli import terminal
from semkernel.cli.choose import RANK_COLUMN
from semkernel.cli.inputs import match_answers, open_table
from semkernel.cli.label_options import split_list
from semkernel.cli.options import AnswerColumn, ClassifierOptions, File, FileOptions, Overwrite
from semkernel.cli.outputs import check_output
from semkernel.cli.setup import Setup
from semkernel.engine.records import Layout
from semkernel.errors import InputError
from semkernel.files.answers import ANSWER_COLUMNS, read_answers
from semkernel.files.table import Table, as_text, listed
from semkernel.files.texts import Texts

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier
    from semkernel.engine.correction import Correction


def fit(
    file: File,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file to write.")],
    label_column: AnswerColumn = None,
    no_answers: Annotated[bool, typer.Option("--no-answers", help="Use the texts alone.")] = False,
    class_shares: Annotated[
        str | None,
        typer.Option(help="Without answers: even, or how common some labels are: spam=0.05."),
    ] = None,
    no_probe: Annotated[
        bool, typer.Option("--no-probe", help="Read no hidden states, so that a server will do.")
    ] = False,
    max_error: Annotated[
        float | None,
        typer.Option(help="Abstain so that at most this share of the answered rows is wrong."),
    ] = None,
    confidence_level: Annotated[float, typer.Option(help="How sure --max-error is to hold.")] = 0.9,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Take answers that the model contradicts.")
    ] = False,
    overwrite: Overwrite = False,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Correct a prompt's bias from texts; with answers, calibrate too."""
    shares = _parse_shares(class_shares) if class_shares else None
    answers: Any = None
    setup = Setup(options)
    with open_table(file, read := reading.for_reading(_layout(setup, reading))) as table:
        if max_error is not None:
            _check_random(table)
        has_answers = label_column or table.matching(None, ANSWER_COLUMNS)
        several = setup.multi_label
        if has_answers and not (no_answers or shares):
            answered = read_answers(table, read, label_column, multi_label=several)
            setup.settle_labels(() if setup.saved else answered.labels(several))
            _, texts, answers, _ = match_answers(answered, setup.labels, table.n_rows, several)
            answers = answers if several else [setup.labels.names[index] for index in answers]
        else:
            if not (no_answers or shares):
                _point_to_answers(table, setup)
            setup.settle_labels()
            texts = list(filter(str.strip, Texts(table, read)))
        texts = Texts(table, read).under_their_column(texts)
    check_output(output, [file, *setup.files], overwrite)

    from semkernel.calibration.error_bound import checked_bound
    from semkernel.classifier import fitting
    from semkernel.classifier.answers import checked_answers
    from semkernel.classifier.shares import checked_shares

    fitting.check_enough(texts)
    if max_error is not None:
        checked_bound(max_error, confidence_level)
        if answers is None:
            raise InputError("--max-error needs answers, to count the mistakes by")
        if options.min_confidence is not None:
            raise InputError("--max-error chooses --min-confidence, so give only one of them")
    if answers is None:
        checked_shares(shares, setup.labels, setup.multi_label)
    else:
        checked_answers(answers, setup.labels, len(texts), setup.multi_label)
    classifier = setup.load()
    with terminal.progress_of_learning(len(texts)) as (advance, step):
        classifier.fit(
            texts, answers, class_shares=shares, probe=not no_probe, check=not no_check,
            max_error=max_error, confidence_level=confidence_level,
            progress=advance, fitting_progress=step,
        )  # fmt: skip
    classifier.save(output)

    _tell_what_was_learnt(classifier, table.n_rows)
    if (bound := classifier.error_bound) and bound.min_confidence is not None:
        terminal.say(str(bound))
    if answers is None and shares is None:
        terminal.say("If you know how common the classes are, --class-shares corrects much more.")
    unbounded = " --min-confidence 0" if bound and bound.min_confidence is None else ""
    how = "without the bound, with" if unbounded else "with"
    terminal.say(f"Use it {how}: semkernel classify FILE --classifier {output}{unbounded}")


def _tell_what_was_learnt(classifier: "Classifier", n_rows: int) -> None:
    report, definition = classifier.fit_report, classifier.definition
    assert report is not None
    given = "texts with answers" if report.counts else "texts without answers"
    n_left_out = n_rows - report.n_texts
    left_out = f", leaving out {n_left_out:,} of the file's {n_rows:,} rows" if n_left_out else ""
    terminal.say(f"Fitted on {report.n_texts:,} {given}{left_out}.")
    for line in str(report).split("\n") if report.counts else ():
        terminal.say(line)
    if len(classifier.candidate_recipes()) > 1:
        terminal.say(f"A token votes for a label above a cosine (tau) of {classifier.recipe.tau}.")
    terminal.say(f"Correction: {_in_words(definition.correction, definition.multi_label)}.")


def _in_words(correction: "Correction", multi_label: bool) -> str:
    """Describes a correction to someone who does not know the calibrators."""
    if not correction:
        return "none, as no correction did clearly better on held-out texts"
    if correction.trust is None:  # it was fitted without answers
        smoothing = ", and similar texts get more similar scores" if correction.probe else ""
        return f"any clear bias toward some labels is reduced{smoothing}"
    if multi_label:
        n_corrected, n_labels = sum(map(bool, correction.chains)), len(correction.chains)
        return f"the probabilities of {n_corrected:,} of the {n_labels:,} labels are recalibrated"
    names = " then ".join(type(each).__name__ for each in correction.chains[0])
    what = f"the probabilities are recalibrated ({names})"
    if correction.probe:
        what = "a linear classifier (a probe) reads the model's hidden states"
    if (percent := round(100 * correction.trust[0])) == 100:
        return what
    return f"{what}. Each result is {percent}% that, and {100 - percent}% the uncorrected one"


def _check_random(table: Table) -> None:
    """Refuses an error bound on rows that `choose` picked as the most informative."""
    from semkernel.classifier.choosing import check_random

    for at in table.matching(RANK_COLUMN, ()):
        check_random(sum(bool(as_text(row.cells[at])) for row in table.rows()), table.n_rows)


def _layout(setup: Setup, reading: FileOptions) -> Layout:
    """Gives the columns to read: those of any earlier fit, unless others are named."""
    return setup.layout_for_a_fit if reading.text_column else setup.layout


def _point_to_answers(table: Table, setup: Setup) -> None:
    """Tells a user whose file has no column of answers how to name one."""
    found = f"{table.name} has no column 'label', only {listed(table.columns)}"
    if not setup.has_labels:
        raise InputError(
            f"{found}; name the answers with --label-column, or give --labels to fit on texts alone"
        )
    if len(table.columns) > 1:
        terminal.say(f"{found}; fitting on texts alone, unless --label-column names the answers")


def _parse_shares(text: str) -> Any:
    if text.strip() == "even":
        return "even"
    try:
        pairs = (item.rpartition("=") for item in split_list(text))
        return {name.strip(): float(share) for name, _, share in pairs}
    except ValueError:
        raise InputError(
            f"--class-shares should be even, or read like a=0.9,b=0.1, got {text!r}"
        ) from None
