"""The saved form of a classifier: versioned JSON, and its schema."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from semkernel._utils.atomic import replacing
from semkernel._utils.schema import first_fault
from semkernel.calibration import Calibrator, ErrorBound
from semkernel.calibration.probe import Probe
from semkernel.classifier.definition import Definition
from semkernel.classifier.fingerprint import Fingerprint
from semkernel.classifier.migrations import MIGRATIONS
from semkernel.engine.correction import Correction
from semkernel.errors import InputError
from semkernel.scoring.labels import LabelSet, plain, restored, stored_value

FORMAT, VERSION = "semkernel classifier", max(MIGRATIONS)
MAX_MB = 500  # a probe for 1,024 labels and two prompts of a model 8,192 wide takes 300


class _SavedLabel(TypedDict):
    value: bool | int | float | str  # as it was given, or an enum's number
    words: list[str]


class _FittedValues(TypedDict):
    n_classes_: Annotated[int, Field(ge=1)]
    temperature_: NotRequired[Annotated[float, Field(gt=0)]]
    weights_: NotRequired[list[list[float]]]
    biases_: NotRequired[list[float]]
    curves_: NotRequired[list[dict[str, float | list[float]]]]


class _SavedCalibrator(TypedDict):
    kind: str
    options: dict[str, bool | int | float | list[float] | None]
    fitted: _FittedValues


class _SavedProbe(TypedDict):
    scale: float
    weights: list[list[float]]
    biases: list[float]


class _SavedCorrection(TypedDict):
    chains: list[list[_SavedCalibrator]]
    probe: _SavedProbe | None
    trust: list[float] | None
    error_bound: ErrorBound | None


def _label_set(saved: dict[str, _SavedLabel]) -> LabelSet:
    return LabelSet({restored(name, each["value"]): each["words"] for name, each in saved.items()})


def _correction(saved: Any) -> Correction:
    chains = [list(map(Calibrator.from_dict, chain)) for chain in saved["chains"]]
    if probe := saved["probe"]:
        probe = Probe(probe["scale"], np.array(probe["weights"]), np.array(probe["biases"]))
    return Correction(**saved | {"chains": chains, "probe": probe})


def _stored_as(form: Any, build: Any) -> GetPydanticSchema:
    """Tells pydantic to validate a field as `form`, and then to pass it through `build`."""
    return GetPydanticSchema(lambda _, schema_of: schema_of(Annotated[form, AfterValidator(build)]))


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclasses.dataclass
class Saved(Definition):
    """A definition with a fingerprint, by which to notice another model, prompt or labels."""

    labels: Annotated[LabelSet, _stored_as(dict[str, _SavedLabel], _label_set)]
    _: dataclasses.KW_ONLY
    correction: Annotated[Correction, _stored_as(_SavedCorrection, _correction)]
    fingerprint: Fingerprint


def write(saved: Saved, path: str | os.PathLike[str]) -> None:
    """Replaces the file all at once, or not at all."""
    content = {"format": FORMAT, "version": VERSION} | vars(saved)
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False, default=_as_json)
    with replacing(Path(path)) as file:
        file.write(text.encode() + b"\n")


def read(path: str | os.PathLike[str]) -> Saved:
    """Opens a file of any released version, and checks all of it."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder; a model's folder goes to --model, or to Classifier")
    with Path(path).open("rb") as file:
        if len(data := file.read(MAX_MB * 10**6 + 1)) > MAX_MB * 10**6:
            raise InputError(f"{path} is not a saved classifier, which has {MAX_MB} MB at most")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved classifier: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not a saved classifier")
    if (version := content.pop("version", None)) not in list(MIGRATIONS):
        known = ", ".join(map(str, MIGRATIONS))
        raise InputError(
            f"{path} has format version {version!r}, and this semkernel reads {known}; "
            "upgrade semkernel"
        )
    try:
        for migrate in MIGRATIONS[version]:
            content = migrate(content)
        saved = _checked(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {first_fault(error)}") from None
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged: {fault}") from error
    saved.model = saved.model and _found_from(Path(path), saved.model)
    saved.encoder = saved.encoder and _found_from(Path(path), saved.encoder)
    return saved


def _found_from(path: Path, model: str) -> str:
    """Looks for a model's folder from here, and then from the file's folder and those above it."""
    found = (folder / model for folder in path.absolute().parents if os.path.isdir(folder / model))
    return model if os.path.isdir(model) else next(map(os.path.relpath, found), model)


def _checked(content: dict[str, Any]) -> Saved:
    """Validates a file's content against the schema, and its parts against each other."""
    saved: Any = TypeAdapter(Saved).validate_json(json.dumps(content), strict=True)
    for part, given in (saved, content), (saved.recipe, content["recipe"]):
        if absent := vars(part).keys() - given.keys():  # a default must not fill the gap
            raise KeyError(min(absent))
    if saved.tau not in (None, saved.recipe.tau):
        raise InputError("tau is not the recipe's; fit a new classifier to change it")
    if saved.recipe.is_tempered != (saved.responses is not None):
        raise InputError("its responses do not go with its recipe")
    # A calibrator knows its own shapes, so each is applied once.
    n_labels, chains = len(saved.labels.names), saved.correction.chains
    Correction(chains).apply(np.full((1, n_labels), 1 / n_labels), saved.multi_label)
    return saved


def _as_json(value: Any) -> Any:
    if isinstance(value, LabelSet):
        pairs = zip(value.words.items(), map(stored_value, value.values), strict=True)
        return {name: {"value": each, "words": words} for (name, words), each in pairs}
    if isinstance(value, Calibrator | Probe):
        return value.to_dict()
    return vars(value) if dataclasses.is_dataclass(value) else plain(value)
