"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from semkernel.engine.records import Layout
from semkernel.files.table import ReadOptions

DEFAULT_MODEL = "google/flan-t5-base"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # with the default model only


def _option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, **more)


File = Annotated[
    Path,
    typer.Argument(help="CSV, TSV, JSON Lines, JSON, Parquet, xlsx or plain lines; - for stdin."),
]
AnswerColumn = Annotated[
    str | None, typer.Option(help="The column of true labels; by default 'label'.")
]
KeepFormulas = Annotated[
    bool,
    typer.Option("--keep-formulas", help="In CSV and TSV, put no apostrophe before =1+1."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]


@dataclass
class FileOptions:
    """The flags that say how to read a table."""

    text_column: Annotated[
        list[str] | None,
        _option("Its name or number; by default 'text'. Repeat it to use several."),
    ] = None
    format: Annotated[str | None, _option("csv, tsv, jsonl, json, parquet, xlsx or txt.")] = None
    encoding: Annotated[str | None, _option("Such as utf-8 or cp1252, where it is unclear.")] = None
    delimiter: Annotated[str | None, _option("One character, or 'tab'.")] = None
    sheet: Annotated[str | None, _option("In a workbook that has several.")] = None
    header_row: Annotated[int | None, _option("Counted from 1; 0 for none.", min=0)] = None
    quotes: Annotated[
        bool | None, _option("Whether quotes enclose cells, or are text.", "--quotes/--no-quotes")
    ] = dataclasses.field(default=None, repr=False)  # training's checkpoints record the repr

    def for_reading(self, layout: Layout | None = None) -> ReadOptions:
        return ReadOptions(**dataclasses.asdict(self), layout=layout or Layout())


@dataclass
class ClassifierOptions:
    """The flags that describe a classifier. Those that it has too are passed on, if given."""

    labels: Annotated[
        str | None,
        _option("Such as joy,anger or, with words, 'pos=good|great,neg=bad'.", "--labels", "-l"),
    ] = None
    labels_file: Annotated[
        Path | None, _option("A label on each line; JSON; or YAML, with descriptions.")
    ] = None
    other: Annotated[str | None, _option("A further label, for texts that fit none.")] = None
    task: Annotated[
        Path | None, _option("YAML: labels and descriptions, or questions; a prompt; columns.")
    ] = None
    classifier: Annotated[
        Path | None, _option("A file that `semkernel fit` wrote.", "--classifier", "-c")
    ] = None
    question: Annotated[str | None, _option("Replaces the prompt's question.")] = None
    system: Annotated[str | None, _option("A system message.")] = None
    template: Annotated[
        list[str] | None,
        _option("The whole prompt, with {text} or any {column}. Repeat it to average several."),
    ] = None
    answer_start: Annotated[
        list[str] | None, _option("The words that begin the answer; once, or for each template.")
    ] = None
    examples: Annotated[Path | None, _option("A few texts and labels, for the prompt.")] = None
    multi_label: Annotated[bool, _option("Ask yes or no of each label.", "--multi-label")] = False
    min_confidence: Annotated[float | None, _option("Abstain below this.", min=0, max=1)] = None
    method: Annotated[str | None, _option("auto (the default), semantic or constrained.")] = None
    k: Annotated[
        int | None, _option("How many tokens may vote; 200 with auto, else 50.", min=1)
    ] = None
    tau: Annotated[float | None, _option("The cosine that a voter must exceed.")] = None
    model: Annotated[
        str | None, _option("A name or a folder.", "--model", "-m", show_default=DEFAULT_MODEL)
    ] = None
    encoder: Annotated[
        str | None,
        _option(f"For a further opinion, or 'none'. The default model has {DEFAULT_ENCODER}."),
    ] = None
    device: Annotated[str | None, _option("Such as cpu or cuda:1.")] = None
    dtype: Annotated[str | None, _option("float32, bfloat16 or float16.")] = None
    backend: Annotated[str | None, _option("triton, cuda, cpu or torch.")] = None
    batch_size: Annotated[int | None, _option("Rows, or requests, at once.", min=1)] = None
    max_length: Annotated[int | None, _option("Cut texts so that prompts fit this.", min=1)] = None
    trust_remote_code: Annotated[
        bool, _option("Let the model run code of its own.", "--trust-remote-code")
    ] = False
    server: Annotated[
        str | None,
        _option("The URL of a server that runs the model. A key is read from SEMKERNEL_API_KEY."),
    ] = None
    server_model: Annotated[str | None, _option("The server's name for the model.")] = None
    timeout: Annotated[float | None, _option("Seconds to wait for the server.")] = None


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass argument as options of their own."""
    own = inspect.signature(command).parameters
    groups = {
        n: p.annotation for n, p in own.items() if p.annotation in (FileOptions, ClassifierOptions)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in members[name]})
        command(**values)

    parameters = [p for name, p in own.items() if name not in groups]
    parameters += [p for fields in members.values() for p in fields.values()]
    call.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    return call
