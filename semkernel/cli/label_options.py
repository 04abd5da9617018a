"""The labels that `--labels` or `--labels-file` gives."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from semkernel.cli.small_files import parse_yaml, read_lines
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet, fold

_ENTRIES = TypeAdapter(
    list[tuple[str, str | list[str] | None]], config=ConfigDict(str_strip_whitespace=True)
)


class GivenLabels(NamedTuple):
    """Each label's words, and what some of the labels mean."""

    words: dict[Any, Any]
    descriptions: dict[str, str]


def given_labels(listed: str | None, path: Path | None) -> GivenLabels:
    if path is None:
        return GivenLabels(_with_words(split_list(listed or "")), {})
    if listed is not None:
        raise InputError("give --labels or --labels-file, not both")
    try:
        lines, suffix = read_lines(path), path.suffix.lower()
        if suffix == ".json":
            content = json.loads("".join(lines), object_pairs_hook=_once_each)
            return GivenLabels(LabelSet(content).words, {})
        if suffix in (".yaml", ".yml"):
            return _from_yaml("".join(lines))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    items = [line.strip() for line in lines if line.strip()]
    if suffix in (".csv", ".tsv") and items:
        items = _column(items, path)
    return GivenLabels(_with_words(items), {})


def split_list(text: str) -> list[str]:
    """Splits a list at commas, except within double quotes."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    items = next(csv.reader([re.sub("[\r\n]", ",", text)], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _column(lines: list[str], path: Path) -> list[str]:
    """Reads the labels in a file of one column, without their quotes or a header."""
    if all(re.search("[,;\t]", re.sub('"[^"]*"', "", line)) for line in lines):
        raise InputError(f"{path} has several columns; give a label on each line, YAML or JSON")
    items = [split_list(line)[0] if re.fullmatch(r'"[^"]*\w.*"', line) else line for line in lines]
    return items[fold(items[0]) in ("label", "labels") :]


def _with_words(items: Iterable[str]) -> dict[str, list[str]]:
    """Maps each label to its words, from items that are a name, or `name=word|word`."""
    pairs = ((re.split(r"(?<=[^<>=])=(?=[^=])", item, maxsplit=1) * 2)[:2] for item in items)
    return _once_each((name.strip(), words.split("|")) for name, words in pairs)


def _from_yaml(text: str) -> GivenLabels:
    content = parse_yaml(text)
    if isinstance(content, dict) and isinstance(content.get("labels"), list | dict | str):
        if len(content) > 1:
            raise InputError("it has other keys beside `labels`; if it is a task, use --task")
        content = content["labels"]
    return labels_in(content)


def labels_in(content: Any) -> GivenLabels:
    """Reads a list of names, a mapping from each to its description or its words, or a mix."""
    if isinstance(content, str):
        return GivenLabels(_with_words(split_list(content)), {})
    items = content if isinstance(content, list) else filter(None, [content])
    pairs = [p for x in items for p in (x.items() if isinstance(x, dict) else [(x, None)])]
    try:
        given = _once_each(_ENTRIES.validate_python(pairs))
    except ValidationError as error:
        place = int(error.errors()[0]["loc"][0]) + 1
        raise InputError(
            f"label {place}: expected `name: description` or `name: [word, word]`"
        ) from None
    if not given:
        raise InputError("it holds no labels")
    return GivenLabels(
        {name: each if isinstance(each, list) else [name] for name, each in given.items()},
        {name: each for name, each in given.items() if isinstance(each, str) and each},
    )


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise InputError(f"the label {name!r} is given twice")
        found[name] = value
    return found
