"""Eight threads share one object, and each gets what it gets alone."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only a model that is loaded by name keeps its prefixes from call to call."""
    path = tmp_path_factory.mktemp("model")
    copy.deepcopy(tiny.model()).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


def assert_safe_to_share(answer, rounds=10):
    alone = np.array([answer(text) for text in TEXTS])
    assert np.abs(np.diff(alone, axis=0)).max(1).min() > 1e-3  # so another's answer would show
    rows = random.Random(1).choices(range(len(TEXTS)), k=rounds * len(TEXTS))
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, [TEXTS[row] for row in rows]))
    np.testing.assert_allclose(together, alone[rows], atol=1e-4)


def test_a_judge(folder):
    judge = sk.Judge(folder)

    def answer(text):
        money, card = judge.ask(text, QUESTIONS).values()
        return [money["noul"], *card["probabilities"].values()]

    assert_safe_to_share(answer)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_classifier(folder, multi_label):
    classifier = sk.Classifier(folder, tiny.WORDS, multi_label=multi_label)
    assert_safe_to_share(lambda text: classifier.predict_proba([text, text + "!"]).ravel())


def test_an_estimator(folder):
    estimator = SemanticClassifier(folder, tiny.WORDS).fit(TEXTS)
    assert_safe_to_share(lambda text: estimator.predict_proba([text])[0], rounds=3)


def test_a_model_in_training_mode_never_drops_out_and_stays_in_that_mode():
    model = copy.deepcopy(tiny.model("gpt2")).train()
    classifier = sk.Classifier(model, tiny.WORDS, tokenizer=tiny.tokenizer())
    assert_safe_to_share(lambda text: classifier.predict_proba([text])[0], rounds=3)
    assert all(module.training for module in model.modules())
