"""`semkernel classify`."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import typer

import semkernel
from semkernel._utils import extras, journal
from semkernel._utils.atomic import replacing
from semkernel.cli import labelling, terminal
from semkernel.cli.inputs import open_table
from semkernel.cli.labellers import Labeller
from semkernel.cli.labelling import Summary, with_problems
from semkernel.cli.options import ClassifierOptions, File, FileOptions, KeepFormulas, Overwrite
from semkernel.cli.outputs import check_output, tell_of_escapes
from semkernel.cli.setup import Setup
from semkernel.errors import InputError
from semkernel.files import writing
from semkernel.files.formats import format_of
from semkernel.files.table import Table, listed
from semkernel.files.texts import Texts

Label = Callable[[Iterator[str], int, int], Iterator[list[Any]]]  # as `labelling.here`


class Paths(NamedTuple):
    """An input and its output."""

    source: Path
    target: Path | None  # None for standard output


class Job(NamedTuple):
    """An open table, and what is to be written for it."""

    table: Table
    texts: Texts
    added: dict[str, type]
    format: str
    output: Path | None
    escapes_formulas: bool

    def write(self, file: BinaryIO, records: Iterator[list[Any]]) -> None:
        # A pipe's reader is a program, which may take a byte-order mark for part of a name.
        n_escaped = writing.write(
            file, self.format, self.table, self.added, records,
            escapes_formulas=self.escapes_formulas, keeps_mark=self.output is not None,
        )  # fmt: skip
        tell_of_escapes(n_escaped)


def classify(
    file: File = Path("-"),
    *,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Its extension picks the format. If FILE is a folder, so is this.",
        ),
    ] = None,
    output_format: Annotated[str | None, typer.Option(help="For a pipe: csv, jsonl, ...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an interrupted run.")] = False,
    overwrite: Overwrite = False,
    keep_formulas: KeepFormulas = False,
    show_prompt: Annotated[
        bool, typer.Option("--show-prompt", help="Print the first text's prompts, and stop.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Use Ray: a cluster, or else this machine."),
    ] = None,
    workers: Annotated[int | None, typer.Option(help="With --ray.", min=1)] = None,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Give each text in a file a probability for each label, or answer a task's questions."""
    output = None if str(output) == "-" else output
    if resume and output is None:
        raise InputError("--resume needs the -o of the run that it finishes")
    if workers and not ray:
        raise InputError("--workers goes with --ray")
    if str(file) == "-" and sys.stdin.isatty():
        raise InputError("give a file, or pipe texts in")
    if ray:
        extras.require("ray", "--ray")
    setup = Setup(options, takes_questions=True)
    labeller, read = setup.labeller(), reading.for_reading(setup.layout)
    label = functools.partial(labelling.here, labeller)
    if ray:
        where: Any = {"address": ray, "workers": workers, "wants_gpus": setup.wants_gpus}
        label = functools.partial(labelling.on_ray, labeller, **where)

    from semkernel.engine.predictions import apart_from

    with contextlib.ExitStack() as stack:
        jobs, pairs = [], list(_pairs(file, output, output_format))
        for source, target in pairs:
            if target is not None:
                # The outputs that a run had written before it was stopped are its own.
                is_own = resume and journal.was_being_published(pairs[0].target or target)
                check_output(target, [source, *setup.files], overwrite or is_own)
            table = stack.enter_context(open_table(source, read))
            added = apart_from(table.columns, labeller.columns)
            format = writing.output_format(target, output_format, table, len(added))
            jobs.append(Job(table, Texts(table, read), added, format, target, not keep_formulas))
        if show_prompt:
            text = next(filter(str.strip, _texts(jobs)), "")
            terminal.show_prompts(labeller.prompts(text))
            return
        setup.tell_error_bound()
        summary = Summary(labeller.columns)
        if output is None:
            as_table = sys.stdout.isatty() and not output_format
            _to_stdout(jobs[0], labeller, label, summary, as_table)
        else:
            run = setup.settings() | dataclasses.asdict(reading)
            run["version"] = semkernel.__version__
            _to_files(jobs, label, summary, run, resume, overwrite)
    summary.report(output, setup.is_users_prompt)


def _pairs(file: Path, output: Path | None, output_format: str | None) -> Iterator[Paths]:
    """Pairs each input with its output. A folder's tables keep their names, in another folder."""
    if not file.is_dir():
        yield Paths(file, output)
        return
    if output is None or format_of(output) or output.resolve().is_relative_to(file.resolve()):
        raise InputError(f"{file} is a folder, so -o must name another folder, outside it")
    # `rglob` does not enter a link to a folder, so that is among what is left out.
    found = sorted(p.relative_to(file) for p in file.rglob("*") if p.is_symlink() or not p.is_dir())
    sources: dict[Path, Path] = {}
    others = []
    for name in found:
        is_private = any(part.startswith((".", "_", "~$")) for part in name.parts)
        if is_private or not (format_of(name) and (file / name).is_file()):
            others.append(str(name))
            continue
        extension = output_format or ("csv" if format_of(name) == "txt" else format_of(name))
        target = output / (name if extension == format_of(name) else f"{name}.{extension}")
        if (first := sources.setdefault(target, name)) != name:
            raise InputError(f"{first} and {name} would both be written to {target}; rename one")
    if not sources:
        raise InputError(f"{file} holds no tables" + f", only {listed(others)}" * bool(others))
    if others:
        terminal.say(f"Reading {file}: leaving out {listed(others)}")
    for target, name in sources.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        yield Paths(file / name, target)


def _texts(jobs: list[Job]) -> Iterator[str]:
    return chain.from_iterable(job.texts for job in jobs)


def _to_files(
    jobs: list[Job],
    label: Label,
    summary: Summary,
    run: dict[str, Any],
    resume: bool,
    overwrite: bool,
) -> None:
    """Labels all the jobs through one journal, and writes the outputs once every row is done."""
    outputs = [job.output for job in jobs if job.output]
    run = run | {"input": [journal.digest_of_file(job.table.path) for job in jobs]}
    total = sum(job.table.n_rows for job in jobs)
    with journal.open_journal(outputs[0], run, resume, overwrite) as kept:
        try:
            if kept.n_rows:
                terminal.say(f"Resuming after {kept.n_rows:,} of {total:,} rows")
            if kept.n_rows < total:
                blocks = label(islice(_texts(jobs), kept.n_rows, None), total, kept.n_rows)
                for records in blocks if kept.n_rows else labelling.unless_all_fail(blocks):
                    kept.append(records)
            if run["input"] != [journal.digest_of_file(job.table.path) for job in jobs]:
                raise InputError("the input changed while it was being classified")
            kept.mark_complete()
            results = kept.records()
            for job, output in zip(jobs, outputs, strict=True):
                own = with_problems(job.texts, islice(results, job.table.n_rows))
                with replacing(output) as file:
                    job.write(file, summary.counting(own))
        except BaseException:
            if kept.holds_results():
                terminal.say("The rows done so far are kept; add --resume to go on")
            raise


def _to_stdout(
    job: Job, labeller: Labeller, label: Label, summary: Summary, as_table: bool
) -> None:
    """Labels one job, and prints its rows as they are done."""
    blocks = labelling.unless_all_fail(label(_texts([job]), job.table.n_rows, 0))
    first = next(blocks, [])  # so that a failure to load prints no header
    records = summary.counting(with_problems(job.texts, chain(first, chain.from_iterable(blocks))))
    if as_table:
        rows = writing.joined(job.table, records)
        labeller.show((job.texts.of(row), row[len(job.table.columns) :]) for row in rows)
    else:
        job.write(sys.stdout.buffer, records)
        sys.stdout.flush()
