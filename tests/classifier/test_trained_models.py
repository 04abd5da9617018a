"""A text-classification model on the engine gives what transformers' pipeline gives."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import transformers

import semkernel as sk
from semkernel.sklearn import SemanticClassifier
from tests.cli.conftest import cli  # noqa: F401
from tests.generation import tiny
from tests.models import trained
from tests.samples import LABELS, TEXTS, read_csv, write_csv

NLI = ["contradiction", "neutral", "entailment"]
UNEVEN = [*tiny.TEXTS, "joy", "fear " * 8 + "fear", "what joy"]


def by_pipeline(model, tokenizer, texts):
    pipeline = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device="cpu"
    )
    found = [{x["label"]: x["score"] for x in each} for each in pipeline(texts, top_k=None)]
    return np.array([[each[name] for name in model.config.id2label.values()] for each in found])


def classifier(labels=None, own=LABELS, **options):
    return sk.Classifier(
        trained.model(labels=own), labels, tokenizer=trained.tokenizer(), **options
    )


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_a_batch_gives_what_the_pipeline_gives_for_each_text(family):
    model = trained.model(family)
    tokenizer = trained.tokenizer(family in ("bert", "xlnet", "fnet"))
    clf = sk.Classifier(model, tokenizer=tokenizer)
    expected = by_pipeline(model, tokenizer, UNEVEN)
    assert expected.std(0).max() > 1e-3
    assert clf.predict_proba(UNEVEN) == pytest.approx(expected, abs=1e-5)
    assert clf.engine.source._may_pad == (family not in ("xlnet", "fnet", "gpt2"))


def test_several_labels_to_a_text_get_a_sigmoid_each_from_one_pass():
    model = trained.model(problem_type="multi_label_classification")
    result = sk.Classifier(model, tokenizer=trained.tokenizer()).classify([*UNEVEN, None])
    expected = by_pipeline(model, trained.tokenizer(), UNEVEN)
    assert result.probs[:-1] == pytest.approx(expected, abs=1e-5)
    assert result.prediction[0] == list(np.array(LABELS)[expected[0] > 0.5])
    assert result.n_tokens[3] == len(trained.tokenizer()("joy").input_ids)
    assert result.notes == [[]] * len(UNEVEN) + [["empty text"]]


@pytest.mark.parametrize(
    ("own", "record"),
    [
        (NLI, {"premise": "I lost my card", "hypothesis": "what joy"}),
        (NLI, {"hypothesis": "what joy", "premise": "I lost my card"}),
        (NLI, {"b": "I lost my card", "a": "what joy"}),
        (LABELS, {"text_pair": "what joy", "text": "I lost my card"}),
    ],
)
def test_pairs_of_texts_are_framed_as_pairs(own, record):
    pair = [{"text": "I lost my card", "text_pair": "what joy"}]
    expected = by_pipeline(trained.model(labels=own), trained.tokenizer(), pair)
    assert classifier(own=own).predict_proba([record]) == pytest.approx(expected, abs=1e-5)


def test_its_labels_may_be_given_in_any_order_or_case():
    clf = classifier(["Fear", "joy", "anger"], other="anger")
    assert clf.classes_.tolist() == ["Fear", "joy", "anger"]
    expected = classifier().predict_proba(UNEVEN)[:, [2, 0, 1]]
    assert clf.predict_proba(UNEVEN) == pytest.approx(expected)


def test_a_long_text_is_cut_and_noted_and_markup_stays_text():
    clf = classifier()
    result = clf.classify(["what joy " * 99, {"a": "fear " * 99, "b": "joy"}, "joy</s>[CLS]"])
    assert result.notes == [["truncated"], ["truncated"], []]
    assert result.n_tokens.max() == 64
    assert clf.prompt({"a": "fear " * 99, "b": "joy"}).endswith("\nb: joy")
    assert clf.question.prompts()[0].encode("joy</s>").ids.count(0) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["sports", "politics"], "own": NLI}, "only the labels .*contradiction"),
        ({"labels": ["joy", "anger"]}, "only the labels"),
        ({"other": "none"}, "only the labels"),
        ({"multi_label": True}, "leave out multi_label"),
        ({"question": "Which?"}, "leave out question"),
        ({"template": "So: {text}"}, "leave out template"),
        ({"descriptions": {"joy": "Glad"}}, "leave out descriptions"),
        ({"examples": [("Yes!", "joy")]}, "leave out examples"),
        ({"system": "Be kind."}, "leave out system"),
        ({"method": "semantic"}, "leave out method"),
        ({"k": 5}, "leave out k"),
        ({"encoder": "any"}, "leave out encoder"),
        ({"own": ["score"]}, "gives a score"),
        ({"own": ["joy", "joy"]}, "config .* is damaged"),
    ],
)
def test_what_it_could_only_ignore_is_refused(options, message):
    with pytest.raises(sk.InputError, match=message):
        classifier(**options)


def test_a_folder_and_a_saved_file_that_are_mixed_up_or_parted(tmp_path):
    folder, file = trained.saved(tmp_path / "student"), tmp_path / "student.json"
    sk.Classifier(folder).save(file)
    with pytest.raises(sk.InputError, match="goes to --classifier"):
        sk.Classifier(file)
    with pytest.raises(sk.InputError, match="goes to --model"):
        sk.Classifier.load(folder)
    (tmp_path / "student").rename(tmp_path / "moved")
    with pytest.raises(sk.InputError, match="put its folder beside"):
        sk.Classifier.load(file)


def test_what_needs_a_language_model_says_so(tmp_path, tiny_folder):
    folder = trained.saved(tmp_path / "model")
    with pytest.raises(sk.InputError, match="no tokens vote"):
        sk.Classifier(folder).explain("joy")
    with pytest.raises(sk.InputError, match="no language-model head"):
        sk.Judge(folder)
    with pytest.raises(sk.InputError, match="give the labels"):
        sk.Classifier(tiny_folder)
    with pytest.raises(sk.InputError, match="cannot load the model"):
        sk.Classifier(tmp_path)
    sk.Classifier(tiny_folder, LABELS).save(tmp_path / "c.json")
    with pytest.raises(sk.InputError, match="saved with the language model"):
        sk.Classifier.load(tmp_path / "c.json", model=folder, strict=False)


@pytest.fixture
def answered(tmp_path):
    """A model's folder, and texts whose answers are its own predictions, but for the least sure."""
    folder = trained.saved(tmp_path / "model")
    texts = [f"{text} {n}" for text in TEXTS for n in range(4)]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = np.log(sk.Classifier(folder).predict_proba(texts))
    model.classifier.bias.data -= model.classifier.bias.new_tensor(logits.mean(0))
    model.save_pretrained(folder)
    result = sk.Classifier(folder).classify(texts)
    is_sure = result.confidence > np.quantile(result.confidence, 0.2)
    return folder, texts, np.where(is_sure, result.prediction, "joy")


def test_a_fit_with_a_bound_is_saved_loaded_and_pickled(answered, tmp_path):
    folder, texts, answers = answered
    clf = sk.Classifier(folder).fit(texts, answers, max_error=0.1)
    clf.save(tmp_path / "c.json")
    expected = clf.classify(texts)
    assert 0 < np.mean([x is None for x in expected.prediction]) < 1
    for again in sk.Classifier.load(tmp_path / "c.json"), pickle.loads(pickle.dumps(clf)):
        assert again.predict(texts).tolist() == expected.prediction.tolist()
        assert again.error_bound == clf.error_bound
    trained.saved(folder, initializer_range=0.2)
    with pytest.raises(sk.InputError, match="weights have changed"):
        sk.Classifier.load(tmp_path / "c.json")


def test_the_estimator_takes_one(answered):
    folder, texts, answers = answered
    assert SemanticClassifier(folder).fit(texts, answers).score(texts, answers) > 0.8


def test_the_commands_take_one(answered, cli):  # noqa: F811
    folder, texts, answers = answered
    write_csv(Path("in.csv"), [["text", "label"], *zip(texts, answers, strict=True)])
    cli("classify", "in.csv", "-m", folder, "-o", "out.csv")
    found = [[float(row[f"p_{x}"]) for x in LABELS] for row in read_csv(Path("out.csv"))]
    assert found == pytest.approx(sk.Classifier(folder).predict_proba(texts), abs=1e-5)
    cli("fit", "in.csv", "-m", folder, "--max-error", "0.1", "-o", "c.json")
    assert "abstained" in cli("classify", "in.csv", "-c", "c.json").err
    said = cli(
        "evaluate", "in.csv", "-m", folder, "--json", "-", "--resamples", "10", "-o", "r.html"
    )
    methods = json.loads(said.out)["methods"]
    assert list(methods) == ["model", "calibrated"]
    assert 0.8 <= methods["model"]["accuracy"]["value"] < 1
    assert "only the labels" in cli("classify", "in.csv", "-m", folder, "-l", "a,b", code=1).err
    assert "cannot load the model" in cli("classify", "in.csv", "-m", ".", code=1).err


def test_calling_a_classifier_gives_the_zero_shot_pipelines_shape():
    nli = trained.model(labels=NLI), trained.tokenizer()
    pipeline = transformers.pipeline("zero-shot-classification", nli[0], tokenizer=nli[1])
    clf = classifier()
    for given in "what joy", tiny.TEXTS:
        theirs, ours = pipeline(given, LABELS), clf(given)
        assert type(ours) is type(theirs)
    for text, found, expected in zip(tiny.TEXTS, ours, theirs, strict=True):
        assert {k: type(v) for k, v in found.items()} == {k: type(v) for k, v in expected.items()}
        probs = dict(zip(LABELS, clf.predict_proba([text])[0], strict=True))
        assert found["sequence"] == text
        assert found["labels"] == sorted(LABELS, key=probs.get, reverse=True)
        assert found["scores"] == pytest.approx([probs[x] for x in found["labels"]], abs=1e-5)
    assert clf("") == {"sequence": "", "labels": [], "scores": []}
