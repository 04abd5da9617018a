"""`semkernel choose`."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from semkernel._utils.atomic import replacing
from semkernel.cli import terminal
from semkernel.cli.inputs import open_table
from semkernel.cli.options import ClassifierOptions, File, FileOptions, KeepFormulas, Overwrite
from semkernel.cli.outputs import check_output, tell_of_escapes
from semkernel.cli.setup import Setup
from semkernel.errors import InputError
from semkernel.files import writing
from semkernel.files.answers import ANSWER_COLUMNS
from semkernel.files.texts import Texts

RANK_COLUMN = "chosen_rank"  # by which `fit` knows that the rows are no random sample


def choose(
    file: File,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="Its extension picks the format.")],
    rows: Annotated[int, typer.Option("--rows", "-n", help="How many to choose.", min=1)] = 50,
    sample: Annotated[
        int | None,
        typer.Option(help="How many random rows the model reads; by default 1,000.", min=1),
    ] = None,
    at_random: Annotated[
        bool, typer.Option("--random", help="Draw them at random, as an error bound needs.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(help="With --random; by default each run draws anew.")
    ] = None,
    overwrite: Overwrite = False,
    keep_formulas: KeepFormulas = False,
    reading: FileOptions,
    options: ClassifierOptions,
) -> None:
    """Write the rows that are most worth labelling, with an empty column for their labels."""
    from semkernel.classifier.choosing import checked_sample
    from semkernel.engine.predictions import apart_from

    if (sample if at_random else seed) is not None:
        raise InputError("--seed goes with --random, and --sample does not")
    setup = Setup(options)
    if not at_random:
        setup.settle_labels()
        sample = checked_sample(rows, sample)
    check_output(output, [file, *setup.files], overwrite)
    with open_table(file, read := reading.for_reading(setup.layout)) as table:
        added: dict[str, type] = {} if table.matching(None, ANSWER_COLUMNS) else {"label": str}
        n_empty = len(added)
        added |= {} if at_random else apart_from(table.columns, {RANK_COLUMN: int})
        format = writing.output_format(output, None, replace(table, n_rows=rows), len(added))
        if at_random:
            places = [place for place, text in enumerate(Texts(table, read)) if text.strip()]
            places = random.Random(seed).sample(places, min(rows, len(places)))
        else:
            texts, classifier = list(Texts(table, read)), setup.load()
            with terminal.progress(min(sample or 0, len(texts))) as advance:
                places = classifier.most_informative(texts, rows, sample=sample, progress=advance)
        if not places:
            raise InputError(f"{table.name} has no new text that the model can read")
        wanted = set(places)
        kept = {place: row for place, row in enumerate(table.rows()) if place in wanted}
    # Not as Parquet, whose own columns would be copied whole from the file.
    chosen = replace(table, format="", rows=lambda: map(kept.__getitem__, places), n_rows=len(kept))
    records = ([*[None] * n_empty, rank][: len(added)] for rank in range(1, len(kept) + 1))
    with replacing(output) as target:
        n_escaped = writing.write(
            target, format, chosen, added, records, escapes_formulas=not keep_formulas
        )
    tell_of_escapes(n_escaped)
    terminal.say(f"Wrote {len(kept):,} of {table.n_rows:,} rows to {output}")
    use = "give the file to evaluate, or to fit with --max-error"
    use = use if at_random else f"give the same options to: semkernel fit {output}"
    terminal.say(f"Fill in their labels, and {use}")
