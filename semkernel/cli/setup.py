"""From a command's options to a classifier, with every possible check before the model loads."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import semkernel
from semkernel._utils.journal import digest_of_file
from semkernel.cli import terminal
from semkernel.cli.inputs import open_table
from semkernel.cli.label_options import given_labels
from semkernel.cli.labellers import ByLabels, ByQuestions, Labeller
from semkernel.cli.options import DEFAULT_ENCODER, DEFAULT_MODEL, ClassifierOptions
from semkernel.cli.task import Task
from semkernel.engine.system_one import checked_questions
from semkernel.engine.wording import (
    checked_descriptions,
    checked_templates,
    is_users_prompt,
    layout_of,
)
from semkernel.errors import InputError
from semkernel.files.answers import read_answers
from semkernel.files.table import ReadOptions, listed
from semkernel.models.options import MODEL_OPTIONS, ModelOptions
from semkernel.scoring.label_texts import texts_of
from semkernel.scoring.labels import LabelSet, is_gap, says_nothing

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier
    from semkernel.classifier.saved import Saved
    from semkernel.engine.question_cache import QuestionCache
    from semkernel.models.classes import Classes

MAX_EXAMPLES = 1000


class Setup:
    """Merges a command's flags, its task file and a saved classifier, in that order of rank."""

    def __init__(self, options: ClassifierOptions, takes_questions: bool = False) -> None:
        given = {
            k: v for k, v in dataclasses.asdict(options).items() if v is not None and v is not False
        }
        names = "labels_file", "task", "classifier", "examples"
        self.files: list[Path] = [given.pop(name) for name in names if name in given]
        self.saved = _read_saved(options.classifier) if options.classifier else None
        task = Task.read(options.task) if options.task else Task()
        if task.questions is not None and not takes_questions:
            raise InputError(f"{options.task} has questions, which only classify asks; give labels")
        self._given_labels = given_labels(options.labels, options.labels_file)
        if task.labels and self._given_labels.words:
            raise InputError(f"{options.task} has labels, so leave out --labels and --labels-file")
        self._given_labels = task.labels or self._given_labels
        self._options, self._questions = options, task.questions
        self.arguments = task.flags() | given
        if descriptions := self._given_labels.descriptions | task.descriptions:
            self.arguments["descriptions"] = descriptions
        has_model = "model" in self.arguments
        self._has_defaults = not (self.saved or has_model or "encoder" in self.arguments)
        if self.arguments.get("encoder", "").lower() == "none":
            if self.saved and self.saved.encoder:
                raise InputError(f"{options.classifier} was saved with an encoder, and needs it")
            del self.arguments["encoder"]
        if self.saved is None:
            if options.server and not has_model:
                raise InputError("--server needs --model, to name the model that it runs")
            self.arguments.setdefault("model", DEFAULT_MODEL)
        merged = (vars(self.saved) if self.saved else {}) | self.arguments
        self.model, self.multi_label = str(merged["model"]), bool(merged.get("multi_label"))
        self.classes = self.own_classes() if has_model and not self.saved else None
        if self.classes:
            self.multi_label |= self.classes.multi_label
            merged["columns"] = self.classes.columns_for(merged.get("columns"))
        asked = checked_templates(merged.get("template"), merged.get("question"), self.multi_label)
        starts = merged.get("answer_start")
        self.is_users_prompt = is_users_prompt(asked[0], starts, self.multi_label)
        self.layout = layout_of(
            *asked, merged.get("columns"), self.multi_label, merged.get("literals", ())
        )
        self.layout = dataclasses.replace(self.layout, fitted_to=self.classes and self.classes.form)
        self.layout_for_a_fit = self.layout
        if self.saved:
            self.layout_for_a_fit = dataclasses.replace(self.layout, fitted_to="either")
            columns = tuple(self.saved.fitted_columns or self.layout.columns or ()) or None
            self.layout = dataclasses.replace(
                self.layout, columns=columns, fitted_to=self.saved.fitted_to
            )
        self.has_labels = bool(self._given_labels.words or self.saved or self.classes)
        self.wants_gpus = options.device != "cpu" and options.server is None

    def labeller(self) -> Labeller:
        """Gives what `classify` asks: the task's questions if it has any, and else the labels."""
        if self._questions is None:
            self.settle_labels()
            return ByLabels(self.load, self.labels.names)
        typed = checked_questions(self._questions).values()
        has_choices = any(each.texts_of_choices() for each in typed)
        options = self._for_questions(f"{self._options.task} has questions", has_choices)
        return ByQuestions(functools.partial(self._load_judge, options), self._questions)

    def question_cache(self) -> "QuestionCache":
        """Loads the model for whatever typed questions may come."""
        from semkernel.engine.core import Engine
        from semkernel.engine.question_cache import WITH_VOTE, QuestionCache

        options = self._for_questions("without labels, only typed questions are asked", True)
        model, system = options.pop("model"), options.pop("system", None)
        self._begin_loading()
        return QuestionCache(Engine(model, ModelOptions(**options), WITH_VOTE.k), system=system)

    def settle_labels(self, seen: Sequence[str] = ()) -> None:
        """Checks the labels. Those `seen` among a file's answers serve if no option gives any."""
        given, saved = self._given_labels.words, self.saved and self.saved.labels
        if self.classes:
            given = given or self.classes.labels.as_mapping()
        if not (given or saved or seen):
            if not self._has_defaults:
                from semkernel.models import loading

                loading.check_exists(self.model, self._options.trust_remote_code)
            raise InputError("give the labels, as in --labels joy,anger,fear")
        other: Any = self.arguments.get("other") or (self.saved and self.saved.other)
        own = LabelSet(given or seen) if given or not saved else saved
        own = own.including(other) if other else own
        if saved and list(own.words.items()) != list(saved.words.items()):
            names = ", ".join(saved.names)
            raise InputError(f"{self._options.classifier} was saved with other labels: {names}")
        has_question = self.arguments.keys() & {"question", "template", "descriptions"}
        if not (given or saved) and says_nothing(
            seen, bool(has_question or self._options.examples)
        ):
            raise InputError(
                f"the answers are {listed(seen, 6)}, which tell the model nothing; say what they "
                f"mean, as in --labels '{seen[0]}=negative,{seen[-1]}=positive', or if the "
                "question does, list them in --labels"
            )
        self.labels: LabelSet = saved or own
        if self.classes:
            self.classes.numbers_of(own)
        self.arguments["labels"] = self.labels.as_mapping()
        described = checked_descriptions(self.arguments.get("descriptions"), self.labels)
        if path := self._options.examples:
            self.arguments["examples"] = self._examples(path)
        is_default = not (self.arguments.keys() & {"template", "answer_start", "multi_label"})
        is_default &= self.arguments.get("method", "auto") == "auto"
        other = other and self.labels.names[self.labels.index(other)]
        if self._has_defaults and is_default and any(texts_of(self.labels, described, (), other)):
            self.arguments["encoder"] = DEFAULT_ENCODER

    def load(self) -> "Classifier":
        """Loads the model, and builds or opens the classifier. `settle_labels` must come first."""
        self._begin_loading()
        if self.saved:
            return semkernel.Classifier.load(self.saved, **self.arguments)
        return semkernel.Classifier(**self.arguments)

    def tell_error_bound(self) -> None:
        """Says what a saved classifier's error bound promises, if it has one."""
        if self.saved and (bound := self.saved.error_bound):
            if self._options.min_confidence not in (None, bound.min_confidence):
                terminal.say("With this --min-confidence, the saved error bound does not apply.")
            elif bound.min_confidence is None:
                terminal.say(f"{bound} Without --min-confidence, no row gets a prediction.")
            else:
                terminal.say(str(bound))

    def settings(self) -> dict[str, Any]:
        """Lists all that the probabilities depend on, beyond rounding."""
        harmless = {"batch_size", "backend", "timeout", "trust_remote_code"}
        names = [*ClassifierOptions.__annotations__, "descriptions", "columns"]
        found = {name: self.arguments.get(name) for name in names if name not in harmless}
        from semkernel.models import loading  # it imports torch, for which `--help` need not wait

        return found | {
            "labels": json.dumps(found["labels"]),  # as text, with their order
            "questions": json.dumps(self._questions),
            "server": bool(found["server"]),  # it may come back on another port
            "classifier": self._options.classifier and digest_of_file(self._options.classifier),
            "model files": loading.files_of(self.model),
            "encoder files": loading.files_of(found["encoder"]) if found["encoder"] else [],
        }

    def own_classes(self) -> "Classes | None":
        """Reads the model's own labels, if it is a trained classifier."""
        from semkernel.models import loading

        trust, server = self._options.trust_remote_code, self._options.server
        return loading.classes_of(self.model, ModelOptions(trust_remote_code=trust, server=server))

    def _examples(self, path: Path) -> list[tuple[str, str]]:
        with open_table(path, options := ReadOptions(layout=self.layout_for_a_fit)) as table:
            if table.n_rows > MAX_EXAMPLES:
                raise InputError(
                    f"{path} has {table.n_rows:,} rows, and a prompt may show {MAX_EXAMPLES:,} "
                    "examples; `semkernel fit` learns from more"
                )
            answered = read_answers(table, options, None)
        known = [*self.labels.names, *(words[0] for words in self.labels.words.values())]
        pairs = zip(answered.texts, answered.answers, strict=True)
        examples = [(str(t), a) for t, a in pairs if a in known or not is_gap(a)]
        if left_out := table.n_rows - len(examples):
            terminal.say(f"{left_out:,} of {table.n_rows:,} examples lack a text or an answer")
        return examples

    def _for_questions(self, why: str, has_choices: bool) -> dict[str, Any]:
        """Gives the options that typed questions take, and refuses the others."""
        if self._has_defaults and has_choices:
            self.arguments["encoder"] = DEFAULT_ENCODER
        given: dict[str, Any] = {"labels": self._given_labels.words, "classifier": self.saved}
        given |= self.arguments | {"examples": self._options.examples, "columns": None}
        taken = {"model", "system", *MODEL_OPTIONS}
        if others := [name for name, value in given.items() if value and name not in taken]:
            raise InputError(f"{why}, and {others[0]} does not go with them")
        return {name: given[name] for name in taken & given.keys()}

    def _load_judge(self, options: dict[str, Any]) -> Any:
        self._begin_loading()
        return semkernel.Judge(**options)

    def _begin_loading(self) -> None:
        encoder = self.arguments.get("encoder") or (self.saved and self.saved.encoder)
        terminal.say(f"Loading {self.model}" + f" and {encoder}" * bool(encoder))
        terminal.hide_weight_bars()


def _read_saved(path: Path) -> "Saved":
    from semkernel.classifier import saved  # it imports torch, for which `--help` need not wait

    return saved.read(path)
