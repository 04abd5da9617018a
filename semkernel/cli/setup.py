"""From a command's options to a classifier, with every possible check before the model loads."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from semkernel.classifier.saved import Saved
from semkernel.cli import terminal
from semkernel.cli.inputs import open_table
from semkernel.cli.label_options import given_labels
from semkernel.cli.options import DEFAULT_MODEL, ClassifierOptions
from semkernel.errors import InputError
from semkernel.files.answers import read_answers
from semkernel.files.table import ReadOptions, Table
from semkernel.scoring.labels import LabelSet, is_gap

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier


class Setup:
    def __init__(self, options: ClassifierOptions, labels_seen: Sequence[str] = ()) -> None:
        """`labels_seen`, from a file's answers, serve if no option gives labels."""
        given = {
            k: v for k, v in dataclasses.asdict(options).items() if v is not None and v is not False
        }
        paths = [given.pop(name, None) for name in ("labels_file", "classifier", "examples")]
        self.files: list[Path] = [path for path in paths if path]
        self.saved = Saved.read(options.classifier) if options.classifier else None
        words, descriptions = given_labels(options.labels, options.labels_file)
        if not (labels := words or (self.saved.labels if self.saved else labels_seen)):
            raise InputError("give the labels, as in --labels joy,anger,fear")
        self.labels = LabelSet(labels)
        if self.saved:
            if list(self.labels.words.items()) != list(self.saved.labels.items()):
                saved = ", ".join(self.saved.labels)
                raise InputError(f"{options.classifier} was saved with other labels: {saved}")
            self.labels = LabelSet(self.saved.given_labels())
        given["labels"] = dict(zip(self.labels.values, self.labels.words.values(), strict=True))
        given |= {"descriptions": descriptions} if descriptions else {}
        self.names = self.labels.names
        self.multi_label = self.saved.multi_label if self.saved else options.multi_label
        if self.saved is None:
            if options.server and not options.model:
                raise InputError("--server needs --model, to name the model that it runs")
            given.setdefault("model", DEFAULT_MODEL)
        if options.examples:
            with open_table(options.examples, ReadOptions()) as table:
                answered = read_answers(table, None, None)
            known = [*self.names, *(words[0] for words in self.labels.words.values())]
            pairs = zip(answered.texts, answered.answers, strict=True)
            given["examples"] = [(t, a) for t, a in pairs if a in known or not is_gap(a)]
            if left_out := table.n_rows - len(given["examples"]):
                terminal.say(f"{left_out:,} of {table.n_rows:,} examples lack a text or an answer")
        self.arguments = given

    def check_templates(self, table: Table) -> None:
        """The model would be shown "{subject}" itself, and never the column of that name."""
        from semkernel.classifier.prompt import FIELD

        written = [*self.arguments.get("template", ()), self.arguments.get("question", "")]
        for name in re.findall(r"\{([^{}]+)\}", FIELD.sub("", " ".join(written))):
            if table.matching(name, ()):
                raise InputError(
                    f"--template cannot fill in {{{name}}}; {{text}} holds several columns, "
                    "each under its name, if --text-column is given for each"
                )

    def load(self) -> "Classifier":
        terminal.say(f"Loading {self.model}")
        from semkernel.classifier.core import Classifier

        hide_weight_bars()
        if self.saved:
            return Classifier.load(self.saved, **self.arguments)
        return Classifier(**self.arguments)

    @property
    def model(self) -> str:
        return str(self.arguments.get("model") or (self.saved and self.saved.model))

    def settings(self) -> dict[str, Any]:
        """All that the probabilities depend on, beyond rounding."""
        harmless = ("batch_size", "backend", "timeout", "trust_remote_code")
        found = {
            name: self.arguments.get(name)
            for name in ClassifierOptions.__annotations__
            if name not in harmless
        }
        folder = Path(self.model)
        files = sorted(folder.glob("*.safetensors")) + sorted(folder.glob("*config.json"))
        return found | {
            "labels": list(self.labels.words.items()),
            "descriptions": self.arguments.get("descriptions"),
            "server": bool(found["server"]),  # it may come back on another port
            "classifier": self.saved and dataclasses.asdict(self.saved),
            "model files": [(f.name, f.stat().st_size, f.stat().st_mtime) for f in files],
        }


def check_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if output.exists():
        if any(_is_same_file(output, path) for path in inputs):
            raise InputError(f"{output} is also an input; write to another file")
        if not output.is_file():
            raise InputError(f"{output} is not an ordinary file")
        if not overwrite:
            raise InputError(f"{output} exists; --overwrite replaces it")
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent} to write {output.name} in")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"the folder {output.parent} is not writable")


def hide_weight_bars() -> None:
    """Those of transformers alone. The Hub's bars, for downloads, stay."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


def _is_same_file(output: Path, source: Path) -> bool:
    try:
        return os.path.samestat(output.stat(), os.fstat(0) if str(source) == "-" else source.stat())
    except OSError:
        return False
