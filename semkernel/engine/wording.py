"""What the user can choose about a prompt, checked before any model loads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from semkernel.engine.records import BRACES, FIELD, Layout
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet

OneOrMore = str | Sequence[str]

DEFAULT_QUESTION = "Which label fits the text best?"
DEFAULT_TEMPLATE = "{question} Answer with one of these labels: {labels}.\n\n{examples}Text: {text}"
MULTI_LABEL_QUESTION = 'Does the label "{label}" fit the text?'
MULTI_LABEL_TEMPLATE = "{examples}Text: {text}\n\n{question} Answer yes or no."


class Wording(NamedTuple):
    """The text of one prompt. Prompts that have the same begin alike."""

    template: str
    answer_start: str
    chat: bool
    lead: str  # between a chat's generation prompt and the answer
    system: str | None
    question: str = ""
    examples: tuple[tuple[str, str], ...] = ()  # each text with the word that answers it


def checked_templates(
    template: OneOrMore | None, question: str | None, multi_label: bool
) -> tuple[list[str], str | None]:
    """Checks the templates and the question, and writes the defaults out."""
    default = MULTI_LABEL_TEMPLATE if multi_label else DEFAULT_TEMPLATE
    templates = _listed("template", default if template is None else template)
    for each in templates:
        layout = layout_of([each], None, None, multi_label)
        if each.count("{text}") > 1 or not (layout.has_text or layout.named):
            raise InputError(
                f"template must contain {{text}} exactly once, or {{fields}}; got {each!r}"
            )
        asked = each.replace("{question}", question or MULTI_LABEL_QUESTION)
        if multi_label and "{label}" not in asked:
            raise InputError("with multi_label, the question or the template must contain {label}")
    if question is not None:
        check_place("question", "question", templates)
    if any("{question}" in each for each in templates):
        question = question or (MULTI_LABEL_QUESTION if multi_label else DEFAULT_QUESTION)
    return templates, question


def one_for_each(answer_start: OneOrMore, templates: Sequence[str]) -> list[str]:
    """Gives each template its start of the answer."""
    if len(starts := _listed("answer_start", answer_start)) not in (1, len(templates)):
        raise InputError(
            f"give one answer_start, or one for each template; got {len(starts)} for "
            f"{len(templates)}"
        )
    return starts * (len(templates) // len(starts))


def check_place(option: str, field: str, templates: Sequence[str]) -> None:
    """Refuses an option for which no template has a `{field}`."""
    if not any(f"{{{field}}}" in each for each in templates):
        raise InputError(f"{option} given, but the template has no {{{field}}} to hold it")


def default_answer_start(template: str, chat: bool, multi_label: bool) -> str:
    """Gives the words that begin the answer, unless the template ends in its own, such as "So:"."""
    last = ["text"] if "{text}" in template else FIELD.findall(template)[-1:]
    ends_in_a_text = any(template.endswith(f"{{{name}}}") for name in last)
    if chat or ends_in_a_text or template == MULTI_LABEL_TEMPLATE:
        return "Answer:" if multi_label else "Label:"
    return ""


def is_users_prompt(
    templates: list[str], answer_starts: list[str] | None, multi_label: bool
) -> bool:
    """Whether the template or the start of the answer is another than the default."""
    default = MULTI_LABEL_TEMPLATE if multi_label else DEFAULT_TEMPLATE
    start = default_answer_start(default, False, multi_label)
    return templates != [default] or answer_starts not in (None, [start])


def layout_of(
    templates: Sequence[str],
    question: str | None,
    columns: Any,
    multi_label: bool,
    literals: Iterable[str] = (),
) -> Layout:
    """Finds which fields of a record the prompts take. The default wording names none."""
    own = [each for each in templates if each not in (DEFAULT_TEMPLATE, MULTI_LABEL_TEMPLATE)]
    is_default = question in (None, DEFAULT_QUESTION, MULTI_LABEL_QUESTION)
    # A record's question may replace the default, unless that is the label's only place.
    if not is_default or (multi_label and not all("{label}" in each for each in own)):
        own = [*(each.replace("{question}", question or "") for each in own), question or ""]
    ours = {"labels", "examples", *["label"] * multi_label, *literals}
    written = [name for name in dict.fromkeys(BRACES.findall("\n".join(own))) if name not in ours]
    return Layout.of(written, any("{text}" in each for each in (*templates, *own)), columns)


def checked_system(system: str | None) -> str | None:
    if not isinstance(system, str | None):
        raise TypeError(f"system must be a string, got {system!r}")
    return system or None


def checked_examples(
    given: Any, labels: LabelSet, layout: Layout, multi_label: bool
) -> list[tuple[str, str]]:
    """Gives each example as a text and its label's name. A label's first word may name it."""
    pairs = list(given.items() if isinstance(given, Mapping) else given)
    if pairs and multi_label:
        raise InputError("examples do not go with multi_label; write them into the template")
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise TypeError("examples must be pairs of a text and its label")
    if wrong := [text for text, _ in pairs if not isinstance(text, str | Mapping)]:
        raise TypeError(f"an example's text must be a string or a mapping, got {wrong[0]!r}")
    name_of_word = {words[0]: name for name, words in labels.words.items()}

    def name_for(label: Any) -> str:
        is_a_word = isinstance(label, str) and label in name_of_word and label not in labels.names
        return name_of_word[label] if is_a_word else labels.names[labels.index(label)]

    return [
        (str(text if isinstance(text, str) else layout.text(text)), name_for(label))
        for text, label in pairs
    ]


def checked_descriptions(
    descriptions: Mapping[Any, str] | None, labels: LabelSet
) -> dict[str, str]:
    """Gives each description on one line, under its label's name."""
    if not isinstance(descriptions, Mapping | None):
        raise TypeError(f"descriptions must map labels to strings, got {descriptions!r}")
    found = {}
    for label, text in (descriptions or {}).items():
        if not isinstance(text, str):
            raise TypeError(f"the description of {label!r} must be a string, got {text!r}")
        found[labels.names[labels.index(label)]] = " ".join(text.split())
    return {name: found[name] for name in labels.names if found.get(name)}


def _listed(name: str, given: OneOrMore) -> list[str]:
    """Gives a string, or a list of them, as a list."""
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(each, str) for each in given):
        raise TypeError(f"{name} must be a string or a list of strings, got {given!r}")
    if not given:
        raise InputError(f"{name} is an empty list")
    return list(given)
