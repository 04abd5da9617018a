"""`semkernel fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from semkernel.cli import terminal
from semkernel.cli.inputs import open_table
from semkernel.cli.options import AnswerColumn, ClassifierOptions, File, FileOptions, Overwrite
from semkernel.cli.setup import Setup, check_output, split_list
from semkernel.files.answers import ANSWER_COLUMNS, read_answers, split_answer


def fit(
    file: File,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file to write.")],
    label_column: AnswerColumn = None,
    no_answers: Annotated[bool, typer.Option("--no-answers", help="Use the texts alone.")] = False,
    class_shares: Annotated[
        str | None,
        typer.Option(help="Without answers: how common each label is, as in spam=0.05,ham=0.95."),
    ] = None,
    no_probe: Annotated[
        bool, typer.Option("--no-probe", help="Read no hidden states, so that a server will do.")
    ] = False,
    overwrite: Overwrite = False,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Correct a prompt's bias from texts; with answers, calibrate too."""
    shares = _parse_shares(class_shares) if class_shares else None
    answers: Any = None
    with open_table(file, reading.for_reading()) as table:
        has_answers = label_column or table.matching(None, ANSWER_COLUMNS)
        if has_answers and not (no_answers or shares):
            several = options.multi_label
            answered = read_answers(table, reading.text_column, label_column, multi_label=several)
            setup, texts = Setup(options, answered.labels(several)), answered.texts
            if setup.multi_label:
                answers = [split_answer(answer) for answer in answered.answers]
            else:
                answers = [setup.names[index] for index in answered.indices(setup.names)]
        else:
            setup = Setup(options)
            texts = list(filter(str.strip, table.texts(table.text_columns(reading.text_column))))
    check_output(output, [file, *setup.files], overwrite)

    from semkernel.classifier import fitting

    fitting.check_enough(len(set(texts)))
    if answers is None:
        fitting.checked_shares(shares, setup.names, setup.multi_label)
    else:
        fitting.checked_answers(answers, setup.names, len(texts), setup.multi_label)
    classifier = setup.load()
    with terminal.progress(len(texts)) as advance:
        classifier.fit(texts, answers, class_shares=shares, probe=not no_probe, progress=advance)
    classifier.save(output)

    given = "texts alone" if answers is None else "texts with answers"
    terminal.say(f"Fitted on {len(texts):,} {given}, of {table.n_rows:,} rows")
    terminal.say(f"tau: {classifier.recipe.tau}; correction: {classifier.correction}")
    if answers is None and shares is None:
        terminal.say("This assumes even classes. If some are rare, fit again with --class-shares.")
    terminal.say(f"Use it with: semkernel classify FILE --classifier {output}")


def _parse_shares(text: str) -> dict[str, float]:
    try:
        pairs = (item.rpartition("=") for item in split_list(text))
        return {name.strip(): float(share) for name, _, share in pairs}
    except ValueError:
        raise ValueError(f"--class-shares should read like a=0.9,b=0.1, got {text!r}") from None
