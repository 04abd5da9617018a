"""Eight threads share one object, and each gets what it gets alone. Each object pickles."""

import copy
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.sklearn import SemanticClassifier
from tests.generation import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
QUESTIONS = {
    "money": {"type": "noul", "instructions": "Is this about a payment?"},
    "card": {"type": "choice", "instructions": "Which?", "criteria": tiny.WORDS},
}
_rng = random.Random(0)
TEXTS = [" ".join(_rng.choices(" ".join(tiny.TEXTS).split(), k=30)) for _ in range(16)]


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def assert_safe_to_share(answer, rounds=10):
    alone = np.array([answer(text) for text in TEXTS])
    assert np.abs(np.diff(alone, axis=0)).max(1).min() > 1e-3  # so another's answer would show
    rows = random.Random(1).choices(range(len(TEXTS)), k=rounds * len(TEXTS))
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, [TEXTS[row] for row in rows]))
    np.testing.assert_allclose(together, alone[rows], atol=1e-4)


def test_a_judge(tiny_folder):
    judge = sk.Judge(tiny_folder)

    def answer(text):
        money, card = judge.ask(text, QUESTIONS).values()
        return [money["noul"], *card["probabilities"].values()]

    assert_safe_to_share(answer)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_classifier(tiny_folder, multi_label):
    classifier = sk.Classifier(tiny_folder, tiny.WORDS, multi_label=multi_label)
    assert_safe_to_share(lambda text: classifier.predict_proba([text, text + "!"]).ravel())


def test_an_estimator(tiny_folder):
    estimator = SemanticClassifier(tiny_folder, tiny.WORDS).fit(TEXTS)
    assert_safe_to_share(lambda text: estimator.predict_proba([text])[0], rounds=3)


def test_a_model_in_training_mode_never_drops_out_and_stays_in_that_mode():
    model = copy.deepcopy(tiny.model("gpt2")).train()
    classifier = sk.Classifier(model, tiny.WORDS, tokenizer=tiny.tokenizer())
    assert_safe_to_share(lambda text: classifier.predict_proba([text])[0], rounds=3)
    assert all(module.training for module in model.modules())


def test_a_call_during_a_fit_sees_the_old_classifier_or_the_new(tiny_folder):
    classifier, shares = sk.Classifier(tiny_folder, tiny.WORDS), [[8, 1, 1], [1, 1, 8]]
    allowed = [classifier.fit(TEXTS, class_shares=s).predict_proba(TEXTS[:1]) for s in shares]
    with ThreadPoolExecutor(8) as pool:
        fits = pool.submit(lambda: [classifier.fit(TEXTS, class_shares=s) for s in shares * 2])
        found = list(pool.map(classifier.predict_proba, [TEXTS[:1]] * 40))
    fits.result()
    assert all(any(np.allclose(each, one, atol=1e-4) for one in allowed) for each in found)


def test_a_processor():
    processor = tiny.processor()

    def answer(text):
        inputs = tiny.encode([text])
        out = tiny.generate(processor, inputs)
        return [*processor.label_probs(out)[0].tolist(), *tiny.new_tokens(out, inputs)[0][:1]]

    assert_safe_to_share(answer, rounds=3)


def test_a_processors_latest_call_is_reported_only_where_it_is_clear_whose_that_is():
    processor = sk.SemanticLogitsProcessor.from_model(tiny.model(), tiny.tokenizer(), tiny.WORDS)
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(tiny.generate, processor, tiny.encode(TEXTS[:1])).result()
        tiny.assert_same(processor.label_probs(), processor.label_probs(streamed))
        own = tiny.generate(processor, tiny.encode(TEXTS[1:2]))
        expected = processor.label_probs()
        pool.submit(tiny.generate, processor, tiny.encode(TEXTS[2:3])).result()
    with pytest.raises(ValueError, match="several threads"):
        processor.label_probs()
    tiny.assert_same(processor.label_probs(own), expected)
    assert copy.deepcopy(processor).labels == processor.labels


def test_a_decoding_loop_may_change_threads():
    fields = sk.SemanticFieldsProcessor.from_model(tiny.model(), tiny.tokenizer(), {"a": [1, 2]})
    ids = (inputs := tiny.encode(TEXTS[:1])).input_ids
    expected = tiny.generate(fields, inputs)
    while ids.shape[1] < expected.shape[1]:
        with ThreadPoolExecutor(1) as pool:
            steered = pool.submit(fields, ids, tiny.model()(ids).logits[:, -1].detach()).result()
        ids = torch.cat([ids, steered.argmax(-1, keepdim=True)], 1)
    assert ids.equal(expected)


@pytest.mark.parametrize("kind", ["qwen3", "t5", "by name"])
def test_each_pickles_without_its_texts_and_leaves_the_model_as_it_was(kind, tiny_folder, tmp_path):
    model = tiny_folder if kind == "by name" else copy.deepcopy(tiny.model(kind))
    before, options = pickle.dumps(model), {"tokenizer": tiny.tokenizer()}
    estimator = SemanticClassifier(model, **options).fit(TEXTS, ["joy", "fear"] * 8)
    classifier, judge = sk.Classifier(model, tiny.WORDS, **options), sk.Judge(model, **options)
    asked = {
        estimator: lambda each: each.predict_proba(TEXTS).ravel(),
        classifier: lambda each: each.predict_proba(TEXTS).ravel(),
        judge: lambda each: [*each.ask(TEXTS[0], QUESTIONS)["card"]["probabilities"].values()],
    }
    for original, answer in asked.items():
        unused, expected = len(pickle.dumps(original)), answer(original)
        assert len(pickle.dumps(original)) == pytest.approx(unused, abs=200)
        joblib.dump(original, tmp_path / "object")
        np.testing.assert_allclose(answer(joblib.load(tmp_path / "object")), expected, atol=1e-5)
    assert len(pickle.dumps(model)) == pytest.approx(len(before), abs=200)
