"""Reading files of labels and tasks, which are small and mostly YAML."""

import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from semkernel.cli.inputs import say_reading
from semkernel.errors import InputError
from semkernel.files import decoding

MAX_SIZE = 1_000_000  # bytes; and characters, once YAML's aliases are written out


def read_lines(path: Path) -> list[str]:
    with path.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        # A copy, since a pipe such as <(cut -f2 …) can be read only once.
        if (copy := Path(folder, "copy")).write_bytes(file.read(MAX_SIZE + 1)) > MAX_SIZE:
            raise InputError(f"a file of labels or a task may have {MAX_SIZE:,} bytes")
        try:
            encoding = decoding.choose_encoding(copy, None)
            lines = list(decoding.lines(copy, encoding))
        except (decoding.UnclearEncoding, UnicodeError):
            raise InputError("its encoding is unclear; save it as UTF-8") from None
    say_reading(str(path), encoding)
    return lines


def parse_yaml(text: str) -> Any:
    """Reads YAML into strings, lists and dicts, so that `no` and `1.10` stay as written."""
    try:
        return yaml.load(text, _StringLoader)
    except (RecursionError, yaml.YAMLError) as error:
        raise InputError(str(error)) from error


class _StringLoader(yaml.BaseLoader):
    """Gives None for a key without a value, and refuses what YAML would quietly misread."""

    _size = 0

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Builds what an alias stands for anew at each use, so that its size is counted."""
        self._size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._size > MAX_SIZE:
            raise InputError(f"with its aliases written out it has over {MAX_SIZE:,} characters")
        if isinstance(node, yaml.ScalarNode):
            return node.value.strip("\n").replace("\xa0", " ")
        _check_commas(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.construct_object(each) for each in node.value]
        found = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {key.start_mark.line + 1}: a key must be a plain name")
            if key.value in found:
                raise InputError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
            self._size += len(key.value)
            is_null = value.value in ("", "~", "null") and not value.style
            found[key.value] = None if is_null else self.construct_object(value)
        return found


def _check_commas(node: Any) -> None:
    """Refuses `{fraud: Theft, scams}`, in which YAML takes "scams" for a further key."""
    if not node.flow_style:
        return
    entries = node.value if isinstance(node, yaml.MappingNode) else map(_as_pair, node.value)
    for (_, value), (key, own) in pairwise(entries):
        text = key.start_mark.buffer
        has_colon = own is not None and ":" in text[key.end_mark.index : own.start_mark.index]
        if _is_unquoted(value) and _is_unquoted(key) and not has_colon:
            raise InputError(
                f"line {key.start_mark.line + 1}: within brackets a comma ends {value.value!r}; "
                f"put the text in quotes, or a colon after {key.value!r}"
            )


def _as_pair(item: Any) -> tuple[Any, Any]:
    """Gives the key and the value of an item such as `a: b` in `[a: b, c]`."""
    is_pair = isinstance(item, yaml.MappingNode) and item.value
    is_bare = is_pair and item.start_mark.index == item.value[0][0].start_mark.index
    return item.value[0] if is_bare else (item, None)


def _is_unquoted(node: Any) -> bool:
    return isinstance(node, yaml.ScalarNode) and bool(node.value) and not node.style
