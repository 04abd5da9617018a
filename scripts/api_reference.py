"""Writes docs/api.md from the docstrings: scripts/run python scripts/api_reference.py"""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = [
    "semkernel",
    "semkernel.reference",
    "semkernel.metrics",
    "semkernel.calibration",
    "semkernel.training",
    "semkernel.sklearn",
    "semkernel.ray",
]
INTRODUCTION = """\
# API reference

<!-- Written by scripts/api_reference.py. Edit the docstrings, not this file. -->

Every public name, with examples that the tests run. In shapes, V is the vocabulary, d the width of
an embedding, L or C the labels, and B or N the rows. The calibrators inherit their methods from
[`Calibrator`](#calibrationcalibrator).
"""
TORCH_HOOKS = {"extra_repr", "get_extra_state", "set_extra_state"}


class Entry(NamedTuple):
    module: str
    name: str  # such as "Classifier.fit"
    value: Any

    @property
    def title(self) -> str:
        return f"{self.module}.{self.name}".removeprefix("semkernel.")

    @property
    def docstring(self) -> str:
        """Its own: `inspect.getdoc` would pass a base class's off as it."""
        return inspect.cleandoc(self.value.__doc__ or "")

    def signature(self) -> inspect.Signature | None:
        """Without annotations, which say less than the text does. None if it is not called."""
        is_error = inspect.isclass(self.value) and issubclass(self.value, Exception)
        if is_error or isinstance(self.value, property) or hasattr(self.value, "from_model"):
            return None
        parameters = inspect.signature(self.value).parameters.values()
        return inspect.Signature(
            [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        )


def exported(module: ModuleType) -> dict[str, Any]:
    """`__all__`, or without one the functions and classes that the module defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    return {name: getattr(module, name) for name in names}


def entries() -> Iterator[Entry]:
    """Each exported name, and under a class its public methods and properties."""
    public = {module: exported(import_module(module)) for module in MODULES}
    listed = [value for names in public.values() for value in names.values()]
    for module, names in public.items():
        for name, value in names.items():
            if not inspect.ismodule(value):
                yield Entry(module, name, value)
            for member in _members(value, listed) if inspect.isclass(value) else ():
                yield Entry(module, f"{name}.{member}", getattr(value, member))


def _members(kind: type, listed: list[Any]) -> list[str]:
    """Names a class's own members, and those of our base classes that have no entry."""
    hidden = [b for b in kind.__mro__ if b.__module__.startswith("semkernel") and b not in listed]
    defined = {name: value for base in (kind, *hidden) for name, value in vars(base).items()}
    return [
        name
        for name, value in defined.items()
        if (not name.startswith("_") or name == "__call__") and name not in TORCH_HOOKS
        if isinstance(value, FunctionType | classmethod | staticmethod | property)
    ]


def sections(docstring: str) -> dict[str, str]:
    """A Google-style docstring's parts by their headings. The description's heading is ""."""
    parts = ["", *re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", docstring, flags=re.M)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {heading: textwrap.dedent(text).strip() for heading, text in pairs}


def items(section: str) -> dict[str, str]:
    """From `name: text`, where further lines of the text are indented."""
    pairs = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", section))
    return {names: text for names, _, text in pairs if names}


def render() -> str:
    everything = list(entries())
    blocks = [INTRODUCTION + "\n" + _contents(everything)]
    for module in MODULES:
        blocks += [f"## `{module}`", inspect.getdoc(import_module(module)).partition("\n\n")[2]]
        blocks += [block for entry in everything if entry.module == module for block in _of(entry)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _contents(everything: list[Entry]) -> str:
    links: dict[str, list[str]] = {module: [] for module in MODULES}
    seen: Counter[str] = Counter()
    for entry in everything:
        anchor = entry.title.lower().replace(".", "")
        number = f"-{seen[anchor]}" if seen[anchor] else ""  # as GitHub tells equal ones apart
        seen[anchor] += 1
        if "." not in entry.name:
            links[entry.module].append(f"[`{entry.name}`](#{anchor}{number})")
    rows = (f"| `{module}` | {', '.join(each)} |" for module, each in links.items())
    return "\n".join(["| Module | Names |", "| --- | --- |", *rows])


def _of(entry: Entry) -> Iterator[str]:
    yield f"{'####' if '.' in entry.name else '###'} `{entry.title}`"
    if (signature := entry.signature()) is not None:
        call = textwrap.fill(f"{entry.name}{signature}", 96, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    for heading, text in sections(entry.docstring).items():
        if heading == "Example":
            yield f"```pycon\n{text.replace('<BLANKLINE>', '')}\n```"
        elif heading == "Returns":
            yield f"**Returns:** {text}"
        elif heading:
            yield f"**{heading}:**"
            named = ((names.replace(", ", "`, `"), rest) for names, rest in items(text).items())
            yield "\n".join(f"- `{names}`: {rest}" for names, rest in named)
        else:
            yield text


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
