import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import semkernel as sk
from semkernel.engine.correction import Correction
from semkernel.ops.table import WeightTable
from tests.classifier.test_classifier import make
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import ANSWERS, LABELS, TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]
Y = [LABELS.index(answer) for answer in ANSWERS]
VERSION_1 = Path(__file__).with_name("saved-version-1.json")


@pytest.fixture(scope="module")
def fitted():
    return make(T5, examples=[("Hooray", "joy")], min_confidence=0.4).fit(TEXTS[:36], ANSWERS[:36])


def test_fitting_helps_on_new_rows_and_is_frozen():
    classifier = make(SMOL, answer_start="Label:")  # one prompt, whose bias is large
    before = sk.metrics.brier(classifier.predict_proba(TEXTS[36:]), Y[36:])
    probs = classifier.fit(TEXTS[:36], class_shares="even").predict_proba(TEXTS[36:])
    assert sk.metrics.brier(probs, Y[36:]) < 0.8 * before
    np.testing.assert_allclose(classifier.predict_proba(TEXTS[-1:]), probs[-1:], atol=1e-4)

    done = []
    classifier.fit([*TEXTS[:36], ""], [*map(str.upper, ANSWERS[:36]), "joy"], progress=done.append)
    assert sum(done) == 37
    assert sk.metrics.brier(classifier.predict_proba(TEXTS[36:]), Y[36:]) < 0.8 * before


def test_known_shares_and_a_fixed_tau_are_kept_to():
    classifier = make(GPT2, tau=0.33)
    classifier.fit(TEXTS[:12], class_shares={"fear": 0.9, "joy": 0.05, "anger": 0.05})
    assert classifier.predict_proba(TEXTS[:12])[:, 2].mean() > 0.7
    assert classifier.fit(TEXTS[:12], Y[:12]).recipe.tau == 0.33


def test_load_builds_one_table(tmp_path, monkeypatch):
    make(GPT2, tau=0.33).save(tmp_path / "saved.json")
    built, pack = [], WeightTable.pack
    monkeypatch.setattr(WeightTable, "pack", lambda *a: built.append(a) or pack(*a))
    loaded = sk.Classifier.load(tmp_path / "saved.json", model=load_model(GPT2)[0])
    assert (len(built), loaded.recipe.tau) == (1, 0.33)


def test_a_correction_prints_on_one_line():
    prior = sk.calibration.PriorCorrection(class_shares=[0.125] * 12)
    assert str(Correction([[prior]])) == f"PriorCorrection(class_shares={[0.125] * 12})"


def test_multi_label_fit_and_round_trip(tmp_path):
    classifier, wanted = make(T5, multi_label=True), np.eye(3)[Y[:24]]
    before = ((classifier.predict_proba(TEXTS[:24]) - wanted) ** 2).mean()
    with pytest.raises(ValueError, match="class_shares"):
        classifier.fit(TEXTS)
    classifier.fit(TEXTS[:24], [[answer] for answer in ANSWERS[:24]]).save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json")
    assert ((loaded.predict_proba(TEXTS[:24]) - wanted) ** 2).mean() < before


@pytest.mark.parametrize(
    ("texts", "answers", "message"),
    [
        (TEXTS[:3] * 9, None, "at least 10 different"),
        (TEXTS, ANSWERS[1:], "60 texts but 59"),
        (TEXTS, ["joy"] * 60, "two classes"),
        (TEXTS, ["envy"] * 60, "'envy' is not one of"),
    ],
)
def test_a_refused_fit_changes_nothing(fitted, texts, answers, message):
    correction = fitted.question.correction
    with pytest.raises(ValueError, match=message):
        fitted.fit(texts, answers)
    assert fitted.question.correction is correction


def test_a_loaded_classifier_keeps_its_recipe_when_auto_changes(fitted, tmp_path, monkeypatch):
    fitted.save(tmp_path / "c.json")
    monkeypatch.setattr("semkernel.scoring.recipe._RECIPES", {"auto": type(fitted.recipe)()})
    loaded = sk.Classifier.load(tmp_path / "c.json")
    assert (loaded.recipe, loaded.min_confidence) == (fitted.recipe, 0.4)
    assert loaded.prompt("Hi") == fitted.prompt("Hi")
    np.testing.assert_allclose(
        loaded.predict_proba(TEXTS[-5:]), fitted.predict_proba(TEXTS[-5:]), atol=1e-4
    )
    sk.Classifier.load(tmp_path / "c.json", dtype="bfloat16")


@pytest.mark.quick
@pytest.mark.parametrize("path", [VERSION_1, VERSION_1.with_stem("saved-version-1-unfitted")])
def test_a_version_1_file_gives_the_probabilities_that_it_gave_also_once_saved_again(
    path, tmp_path
):
    expected = json.loads(path.with_suffix(".probs.json").read_text())
    opened = sk.Classifier.load(path)
    opened.save(again := tmp_path / "c.json")
    assert json.loads(again.read_text())["version"] == 5
    for classifier in (opened, sk.Classifier.load(again, model=load_model(T5)[0])):
        probs = classifier.predict_proba(list(expected))
        np.testing.assert_allclose(probs, list(expected.values()), atol=1e-3)


def test_another_model_prompt_or_label_set_is_noticed(fitted, tmp_path):
    fitted.save(path := tmp_path / "c.json")
    tuned = copy.deepcopy(load_model(T5)[0])
    tuned.decoder.final_layer_norm.weight.data *= -1
    for options, message in [
        ({"model": load_model(GPT2)[0]}, "not the one"),
        ({"model": tuned}, "answers a test text differently"),
        ({"question": "Mood?"}, "prompt"),
        ({"labels": LABELS[::-1]}, "labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            sk.Classifier.load(path, **{"model": load_model(T5)[0]} | options)
    with pytest.warns(sk.SemkernelWarning, match="may not fit"):
        sk.Classifier.load(path, model=tuned, strict=False)


def test_a_model_that_has_moved_gets_a_hint_that_works(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, "my model")  # no name on the Hub has a space, so none is sought
    Path("saved").mkdir()
    sk.Classifier("my model", LABELS).save("saved/c.json")
    Path("my model").rename("elsewhere")
    with pytest.raises(ValueError, match=r"if it has moved, put its folder beside saved/c\.json"):
        sk.Classifier.load("saved/c.json")
    with pytest.raises(ValueError, match="cannot load the model 'a typo'") as mistyped:
        sk.Classifier.load("saved/c.json", model="a typo")
    assert "has moved" not in str(mistyped.value)

    sk.Classifier.load("saved/c.json", model="elsewhere")
    Path("elsewhere").rename("saved/my model")
    sk.Classifier.load("saved/c.json")

    Path("saved/my model/model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match="cannot load the model") as damaged:
        sk.Classifier.load("saved/c.json")
    assert "has moved" not in str(damaged.value)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [(sk.Classifier, [T5, LABELS]), (sk.Classifier.load, [VERSION_1]), (sk.Judge, [T5])],
)
def test_an_unknown_option_is_refused_under_the_name_that_was_called(call, arguments):
    message = rf"^{call.__qualname__}\(\) got an unexpected keyword argument 'hypothesis_template'"
    with pytest.raises(TypeError, match=message):
        call(*arguments, hypothesis_template="It is {}.")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a saved classifier"),
        (lambda text: "[]", "not a saved classifier"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "upgrade semkernel"),
        (lambda text: text.replace('"recipe"', '"receipt"'), "lacks 'recipe'"),
        (lambda text: text.replace('"kind": "', '"kind": "x'), "damaged"),
    ],
)
def test_damaged_files_are_refused(damage, message, tmp_path):
    (tmp_path / "c.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        sk.Classifier.load(tmp_path / "c.json")


def test_a_failed_save_leaves_the_old_file(fitted, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "c.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"c\.json"):
        fitted.save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("c.json", "old")]
