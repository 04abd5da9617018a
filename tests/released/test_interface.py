"""A program that follows the last release's manual keeps working."""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.released import interface

RELEASE = Path(__file__).with_name("0fc9a41")
NAMES = json.loads((RELEASE / "names.json").read_text())
# What has changed on purpose, with the words by which the changelog gives its upgrade step.
BREAKS = {
    **dict.fromkeys(
        [
            "semkernel:Classifier.__init__",
            "semkernel.sklearn:SemanticClassifier.__init__",
            *(
                f"semkernel:Semantic{kind}.from_model"
                for kind in ("LogitsProcessor", "FieldsProcessor", "Monitor")
            ),
        ],
        "`k=50`",
    ),
    "semkernel:Explanation.__init__": "`Explanation(...)`",
    "semkernel:SemanticFieldsProcessor.__init__": "`from_model`",
    "semkernel:SemanticLogitsProcessor.__init__": "`from_model`",
    "semkernel.training:CalibratedTrainer.__init__": '`calibration="platt_binning"`',
    "semkernel.training:CalibrationLoss.__init__": '`CalibrationLoss("platt_binning")`',
    "train --calibration": "`--calibration platt_binning_top`",
    "train --test-file": "`--test-file`",
    "evaluate --html": "`--html`",
    **{f"{name} --answer-column": "`--answer-column`" for name in ("fit", "evaluate", "train")},
}


def accepts_every_call(now, then):
    """Parameters keep their names, defaults and places, and new ones are optional."""
    # One that was required may gain a default.
    required = [[kind, text.partition("=")[0]] for kind, text in now]
    now = [bare if bare in then else each for each, bare in zip(now, required, strict=True)]
    by_place = [each for each in then if each[0] == "POSITIONAL_OR_KEYWORD"]
    added = [text for kind, text in now if [kind, text] not in then]
    return (
        now[: len(by_place)] == by_place
        and all(each in now for each in then)
        and all("=" in text or text.startswith("*") for text in added)
    )


def test_every_name_argument_flag_and_default_stays_or_has_its_upgrade_step():
    broken = set()
    for name, then in NAMES.items():
        value = pkgutil.resolve_name(name)
        if then is not None and not accepts_every_call(interface.parameters(value), then):
            broken.add(name)
    flags = json.loads((RELEASE / "flags.json").read_text())
    broken |= {flag for flag, _ in flags.items() - interface.flags().items()}
    assert broken == BREAKS.keys()
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for words in BREAKS.values() if words not in changelog] == []


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, d=3, *, e=4, c=2: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_breaking_change_would_be_noticed(changed, is_compatible):
    then = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_every_call(interface.parameters(changed), then) == is_compatible
