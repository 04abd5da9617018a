"""`--task`: what to ask, and of which columns, kept in a YAML file."""

import difflib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from semkernel._utils.schema import first_fault
from semkernel.cli.label_options import GivenLabels, labels_in
from semkernel.cli.small_files import parse_yaml, read_lines
from semkernel.errors import InputError

_OneOrMore = Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class Task(BaseModel):
    """A task file. All but `labels`, `descriptions`, `columns` and `questions` are flags too."""

    labels: GivenLabels | None = None
    other: str | None = None
    descriptions: dict[str, str] = {}
    columns: _OneOrMore | None = None
    question: str | None = None
    system: str | None = None
    template: _OneOrMore | None = None
    answer_start: _OneOrMore | None = None
    multi_label: bool = False
    model: str | None = None
    encoder: str | None = None
    questions: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> "Task":
        try:
            if not isinstance(content := parse_yaml("".join(read_lines(path))), dict):
                raise InputError("expected keys such as `labels:` and `question:`")
            if key := next((key for key in content if key not in cls.model_fields), None):
                known = difflib.get_close_matches(key, cls.model_fields, 1) or cls.model_fields
                raise InputError(f"a task has no key {key!r}; it has {', '.join(known)}")
            if "labels" in content:
                content["labels"] = labels_in(content["labels"])
            return cls(**{key: value for key, value in content.items() if value is not None})
        except ValidationError as error:
            raise InputError(f"cannot read {path}: {first_fault(error)}") from None
        except InputError as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def flags(self) -> dict[str, Any]:
        return self.model_dump(exclude={"labels", "descriptions", "questions"}, exclude_unset=True)
