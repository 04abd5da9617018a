"""`semkernel distil`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from semkernel._utils import extras, journal
from semkernel.cli import terminal
from semkernel.cli.inputs import match_answers, open_table
from semkernel.cli.options import ClassifierOptions, File, FileOptions
from semkernel.cli.setup import Setup
from semkernel.errors import InputError
from semkernel.files.answers import ANSWER_COLUMNS, read_answers
from semkernel.files.table import ReadOptions, Table
from semkernel.files.texts import Texts


def distil(
    file: File,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the student.")],
    answers: Annotated[
        Path | None, typer.Option(help="A further file, of texts with their answers.")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(help="The column of answers, if not 'label'. Cells may be empty.")
    ] = None,
    no_answers: Annotated[bool, typer.Option("--no-answers", help="Ignore FILE's own.")] = False,
    student: Annotated[
        str | None,
        typer.Option(
            help="The encoder to start from.", show_default="4 layers of all-MiniLM-L6-v2"
        ),
    ] = None,
    sample: Annotated[int, typer.Option(help="How many texts the teacher labels.", min=1)] = 2000,
    epochs: Annotated[
        float | None, typer.Option(min=0.001, show_default="4, and more for a small sample")
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0)] = 1e-4,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an interrupted run.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder in use.")
    ] = False,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Train a small, fast encoder to give a classifier's probabilities.

    The options for labels, prompts and the model describe the teacher, as in classify.
    """
    extras.require("train", "distil")
    if options.min_confidence is not None:
        raise InputError("the student learns probabilities; set --min-confidence when you use it")
    (setup := Setup(options)).settle_labels()
    from semkernel.models import loading
    from semkernel.training import distillation, teaching

    distillation.check_folder(output, resume, overwrite)
    read, rows = reading.for_reading(setup.layout), []
    with open_table(file, read) as table:
        source = Texts(table, read)
        drawn = source.under_their_column(teaching.sampled(source, sample, seed))
        has_answers = table.matching(label_column, ANSWER_COLUMNS) or (label_column and not answers)
        if has_answers and not no_answers:
            rows += _answered(table, read, label_column, setup, may_lack=True)
    if answers:
        with open_table(answers, read) as table:
            rows += _answered(table, read, label_column, setup, may_lack=False)
    texts = drawn + [text for text, _ in rows]
    distillation.check_enough(len(texts))
    loading.check_exists(student or distillation.DEFAULT_STUDENT, options.trust_remote_code)

    teacher = setup.load()
    try:
        with terminal.progress_of_learning(len(drawn), "the training") as (advance, step):
            report = distillation.distil(
                teacher, texts, output, student=student, sample=len(texts), seed=seed,
                answers=[None] * len(drawn) + [answer for _, answer in rows] if rows else None,
                epochs=epochs, learning_rate=learning_rate, use_cpu=options.device == "cpu",
                trust_remote_code=options.trust_remote_code, resume=resume, overwrite=overwrite,
                progress=advance, training_progress=step,
            )  # fmt: skip
    except BaseException:
        if not resume and journal.path_for(output.resolve()).exists():
            terminal.say("The teacher's work so far is kept; add --resume to go on")
        raise
    for line in str(report).split("\n"):
        terminal.say(line)
    if teacher.error_bound or teacher.min_confidence:
        terminal.say(
            "The teacher's threshold does not hold for the student. For one that does: "
            f"semkernel fit ANSWERED --model {output} --max-error E -o FILE"
        )
    terminal.say(f"Use it with: semkernel classify FILE --model {output}")


def _answered(
    table: Table, read: ReadOptions, column: str | None, setup: Setup, may_lack: bool
) -> list[tuple[str, Any]]:
    """Pairs texts with their answers. An empty cell is none, even with several labels to a text."""
    answered = read_answers(table, read, column, may_lack=may_lack)
    _, texts, y, _ = match_answers(answered, setup.labels, len(answered.rows), setup.multi_label)
    terminal.say(f"{len(y):,} of {table.n_rows:,} rows of {table.name} have an answer")
    return list(
        zip(texts, y if setup.multi_label else [setup.labels.names[i] for i in y], strict=True)
    )
