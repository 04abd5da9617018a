"""`semkernel train`."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from semkernel._utils import extras
from semkernel._utils.atomic import replacing
from semkernel._utils.iteration import chunks
from semkernel._utils.journal import digest_of_file
from semkernel.cli import terminal
from semkernel.cli.inputs import match_answers, open_table
from semkernel.cli.label_options import split_list
from semkernel.cli.labelling import with_problems
from semkernel.cli.options import AnswerColumn, File, FileOptions, KeepFormulas
from semkernel.cli.outputs import tell_of_escapes
from semkernel.errors import InputError
from semkernel.files import writing
from semkernel.files.answers import read_answers
from semkernel.files.table import Table
from semkernel.files.texts import Texts
from semkernel.scoring.labels import LabelSet

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier
    from semkernel.training.finetuning import Schedule
    from semkernel.training.loss import CalibrationLoss

PREDICTIONS = "test_predictions.csv"
DEFAULT = "platt_binning_pinned"
CALIBRATIONS = (DEFAULT, "temperature", "none", "platt_binning", "platt_binning_top", "poscal")


def train(
    file: File,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the model.")],
    model: Annotated[
        str, typer.Option("--model", "-m", help="The encoder to start from.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    test: Annotated[
        Path | None, typer.Option(help=f"Its probabilities go to {PREDICTIONS} in the folder.")
    ] = None,
    label_column: AnswerColumn = None,
    labels: Annotated[
        str | None, typer.Option("--labels", "-l", help="By default, those among the answers.")
    ] = None,
    calibration: Annotated[
        str, typer.Option(help=f"{', '.join(CALIBRATIONS[:-1])} or {CALIBRATIONS[-1]}.")
    ] = DEFAULT,
    weight: Annotated[float, typer.Option(help="Of the calibration term.", min=0)] = 1.0,
    bins: Annotated[int, typer.Option(min=1)] = 10,
    distance: Annotated[
        str | None,
        typer.Option(help="squared or kl, for the papers' methods.", show_default="squared"),
    ] = None,
    refresh_every: Annotated[
        int | None, typer.Option(help="In steps.", min=1, show_default="each epoch")
    ] = None,
    refresh_rows: Annotated[
        int | None,
        typer.Option(help="Scored by a refresh of the papers' methods.", min=1, show_default="all"),
    ] = None,
    epochs: Annotated[float, typer.Option(min=0.001)] = 3,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    learning_rate: Annotated[float, typer.Option(min=0)] = 5e-5,
    max_length: Annotated[int, typer.Option(help="Texts are cut to so many tokens.", min=8)] = 128,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last epoch.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder in use.")
    ] = False,
    keep_formulas: KeepFormulas = False,
    reading: FileOptions,
) -> None:
    """Fine-tune a classifier, with calibration as part of its loss."""
    if calibration not in CALIBRATIONS:
        raise InputError(f"--calibration must be one of {CALIBRATIONS}, got {calibration!r}")
    if calibration == DEFAULT and distance not in (None, "kl"):
        raise InputError(f"{DEFAULT} is always KL: leave out --distance, or set --calibration")
    extras.require("train", "training")
    checkpoints = output / "checkpoints"
    _check_folder(output, checkpoints, [file, test], resume, overwrite)
    read = reading.for_reading()
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(open_table(file, read))
        answered = read_answers(table, read, label_column)
        names = split_list(labels) if labels else answered.labels()
        _, texts, y, _ = match_answers(answered, LabelSet(names), table.n_rows)
        test_table = test and stack.enter_context(open_table(test, read))
        test_texts = Texts(test_table, read) if test_table else None

        from semkernel._utils.splits import group_of
        from semkernel.models.loading import load_config
        from semkernel.training import finetuning
        from semkernel.training.loss import CalibrationLoss

        options: dict[str, Any] = {"weight": weight, "bins": bins}
        options |= {"distance": distance or "squared"}
        options |= {"refresh_every": refresh_every, "refresh_rows": refresh_rows}
        schedule = finetuning.Schedule(epochs, batch_size, learning_rate, max_length, seed)
        # As checkpoints have it on record, where a lone text column is a string.
        if reading.text_column and len(reading.text_column) == 1:
            reading = dataclasses.replace(reading, text_column=reading.text_column[0])  # type: ignore[arg-type]
        settings = model, calibration, options, schedule, reading, label_column
        given = [each for each in (labels, reading.quotes) if each not in (None, "")]
        run = json.dumps([digest_of_file(table.path), repr(settings), *given])
        groups: Any = list(map(group_of, texts))
        trained_on = set(groups)
        if len(trained_on) < len(groups):
            if resume and _recorded(checkpoints) == run:  # 0.2.0 split by row, and this one goes on
                groups = range(len(texts))
            else:
                run += " by text"
        finetuning.check_classes(groups, y, names)
        if n_seen := sum(group_of(text) in trained_on for text in test_texts or ()):
            terminal.say(f"warning: {n_seen:,} rows of --test are trained on, and will flatter it")
        loss = CalibrationLoss("platt_binning", weight=0)
        if calibration not in ("none", "temperature"):
            loss = CalibrationLoss(calibration, **options)  # type: ignore[arg-type]
        if loss.weight and calibration != DEFAULT and epochs <= 1 and refresh_every is None:
            terminal.say("warning: the loss acts only after the first epoch; set --refresh-every")
        split = finetuning.hold_out(texts, y, groups, calibration, seed)

        load_config(model, trust_remote_code)
        terminal.hide_weight_bars()
        tuning = finetuning.FineTuning(model, names, schedule, trust_remote_code)
        for remark in tuning.check_texts(texts, "--model")[1]:
            terminal.say(f"warning: {remark}")
        last = _last_checkpoint(checkpoints, run, resume)
        saving: dict[str, Any] = {"save_strategy": "epoch", "save_total_limit": 2}
        trainer = tuning.trainer(split, loss, checkpoints, **saving)
        with terminal.progress(total := round(epochs * len(split.y))) as advance:
            trainer.add_callback(finetuning.Reporter(lambda share: advance(share * total)))
            trainer.train(resume_from_checkpoint=last)
        if not trainer.is_world_process_zero():
            return
        if loss.pinned is not None:
            terminal.say("The model grew overconfident, and trained on with pinned targets")
        if trainer.temperature is not None:
            n_held = len(split.held_y)
            terminal.say(f"Temperature {trainer.temperature:.2f}, from {n_held:,} held-out rows")
        trained = Texts(table, read).under_their_column(split.texts)
        tuning.save(output, trained, LabelSet(names))
        terminal.say(f"Saved the model. Use it with: semkernel classify FILE --model {output}")
        if (favourite := tuning.collapsed_to(texts, y)) is not None:
            terminal.say(
                f"warning: the model has collapsed to one class: it answers {names[favourite]!r} "
                f"for nearly every row. {_remedy(loss, schedule)}"
            )
        if test_table and test_texts:
            path = output / PREDICTIONS
            _write_predictions(tuning.classifier(), test_table, test_texts, path, not keep_formulas)
        shutil.rmtree(checkpoints)


def _remedy(loss: "CalibrationLoss", schedule: "Schedule") -> str:
    """Names the setting that is likeliest to have caused a collapse."""
    if schedule.learning_rate > 3e-4:
        return f"Lower --learning-rate from {schedule.learning_rate:g}, say to 5e-5"
    if loss.pinned is not None and loss.weight > 1:
        return f"Lower --weight from {loss.weight:g} to 1"
    has_acted = loss.weight and (schedule.epochs > 1 or loss.refresh_every)
    if loss.method != DEFAULT and has_acted and (loss.distance == "kl" or loss.weight > 1):
        return f"Lower --weight from {loss.weight:g}, or use --calibration {DEFAULT}"
    return (
        f"It may have had too few steps: raise --epochs from {schedule.epochs:g}, "
        f"or --learning-rate from {schedule.learning_rate:g}"
    )


def _check_folder(
    output: Path, checkpoints: Path, inputs: list[Path | None], resume: bool, overwrite: bool
) -> None:
    """Refuses an output that is a file, is in use, or would overwrite an input."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file; -o names a folder")
    if (output / PREDICTIONS).resolve() in [path.resolve() for path in inputs if path]:
        raise InputError(f"{output / PREDICTIONS} is also an input; write to another folder")
    is_unfinished = (checkpoints / "run.json").exists()
    if checkpoints.exists() and not is_unfinished:
        raise InputError(f"{checkpoints} is in the way, and is not from `semkernel train`")
    if any(output.glob("*")) and not (overwrite or (resume and is_unfinished)):
        hint = "--resume goes on, " * is_unfinished
        raise InputError(f"{output} is not empty; {hint}--overwrite writes over it")


def _recorded(folder: Path) -> str | None:
    return (folder / "run.json").read_text() if (folder / "run.json").exists() else None


def _last_checkpoint(folder: Path, run: str, resume: bool) -> str | None:
    """Finds the last one that was written to its end, or makes a new run's folder ready."""
    if resume and (recorded := _recorded(folder)):
        if recorded != run:
            other = [
                name for name in CALIBRATIONS if repr(name) in recorded and repr(name) not in run
            ]
            hint = f"; it began with --calibration {other[0]}" if other else ""
            raise InputError(f"cannot resume, as the file or the options have changed{hint}")
        whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json")]
        return str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None
    for stale in folder.glob("checkpoint-*"):
        shutil.rmtree(stale)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(run)
    return None


def _write_predictions(
    classifier: "Classifier", table: Table, given: Texts, path: Path, escapes: bool
) -> None:
    from semkernel.engine.predictions import result_columns

    records = (
        each for texts in chunks(given, 1024) for each in classifier.classify(texts).records()
    )
    with replacing(path) as file:
        added = result_columns(classifier.classes_, table.columns)
        noted = with_problems(given, records)
        tell_of_escapes(writing.write(file, "csv", table, added, noted, escapes_formulas=escapes))
    terminal.say(f"Check its probabilities with: semkernel evaluate {path}")
