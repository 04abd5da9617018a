"""Bringing the files of earlier releases to today's version, so that they give the same results."""

import re
from typing import Any

from pydantic import BaseModel, TypeAdapter

from semkernel.classifier.fitted_texts import FittedTexts
from semkernel.engine.records import BRACES

Content = dict[str, Any]
_FLAG: TypeAdapter[bool | None] = TypeAdapter(bool | None)  # saved as it was given, even as 1


class _OldWording(BaseModel):
    """A prompt as versions 1 and 4 spelled it out."""

    template: str
    question: str
    answer_start: str
    examples: list[tuple[str, str]]
    chat: bool | None
    system: str | None = None


def _from_version_1(content: Content) -> Content:
    """Brings a file of version 1 to version 4.

    Version 1 had one prompt, strings as labels, and no lead or added tokens.
    """
    recipe, default_tau = content["recipe"], 0.2 if content["method"] == "auto" else 0.8
    # It did not say whether tau was fixed. One that no fit would have chosen was the user's.
    chosen = (0.1, 0.2, 0.4, 0.8) if content["fitted_on"] else (default_tau,)
    renamed = {"wordings": [content.pop("wording")], "test_answer": content.pop("probe")}
    return {
        **dict.fromkeys(["open_prompt", "probe", "columns", "error_bound"]),
        **content,
        **renamed,
        "recipe": {"cap": None, "open_weight": 0.0, **recipe},
        "tau": None if recipe["tau"] in chosen else recipe["tau"],
        "values": list(content["labels"]),
        "descriptions": {},
        "follows_markup": False,
    }


def _from_version_4(content: Content) -> Content:
    """Brings a file of version 4 to version 5.

    Version 4 spelled each prompt out, let a record fill fewer braces, and had plain digests.
    """

    def taken(*keys: str) -> Content:
        return {key: content.pop(key) for key in keys}

    wordings = list(map(_OldWording.model_validate, content.pop("wordings")))
    first, templates = wordings[0], [each.template for each in wordings]
    question = first.question if any("{question}" in each for each in templates) else None
    written = BRACES.findall("\n".join([*templates, question or ""]))
    literals = {n: f"{{{n}}}" for n in written if not re.fullmatch(r"""\w[^"':,|]*""", n)}
    if "label" in written and not content["multi_label"]:
        literals["label"] = ""
    open_prior = None
    if asked_openly := content["open_prompt"]:
        worded = _OldWording.model_validate(asked_openly["wording"])
        open_prior = asked_openly["prior"]
        asked_openly = {"template": worded.template, "answer_start": worded.answer_start}
    labels = zip(content["labels"].items(), content.pop("values"), strict=True)
    name_of = {words[0]: name for name, words in content["labels"].items()}
    has_markup = _FLAG.validate_python(content.pop("follows_markup"))
    digests, columns = content.pop("fitted_on"), content["columns"]
    changed: Content = {
        "labels": {name: {"value": value, "words": words} for (name, words), value in labels},
        "question": question,
        "template": templates,
        "system": first.system,
        "answer_start": [each.answer_start for each in wordings],
        "examples": [[text, name_of[word]] for text, word in first.examples],
        "chat": bool(first.chat),
        "multi_label": bool(_FLAG.validate_python(content["multi_label"])),
        "lead": None if has_markup else "",
        "added_tokens": None if has_markup else [],
        "literals": literals,
        "open_prompt": asked_openly,
        "open_prior": open_prior,
        **dict.fromkeys(["other", "encoder", "responses"]),
        "recipe": content["recipe"] | {"temperature": 1.0},
        "correction": taken("chains", "probe", "error_bound") | {"trust": None},
        "fitted_to": "records" if digests and len(columns or ()) > 1 else "either",
        **dict.fromkeys(["fitted_columns", "fitted_as_long"]),
        "fitted_texts": vars(FittedTexts.of_plain(digests)) if digests else None,
        "fingerprint": taken("head_shape", "head_sample", "prompt_digest", "test_answer"),
    }
    changed["fingerprint"] |= {"identity": None, "test_vector": []}
    return content | changed


# What to apply, in turn, to a file of each released version.
MIGRATIONS = {1: [_from_version_1, _from_version_4], 4: [_from_version_4], 5: []}
