"""Choosing the texts that are most worth labelling."""

import pickle

import numpy as np
import pytest

import semkernel as sk
from semkernel.classifier import choosing
from tests.classifier.test_default_method import classifier
from tests.samples import ANSWERS, LABELS, TEXTS

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


@pytest.mark.parametrize("seed", range(3))
def test_rare_labels_are_covered_where_random_rows_miss_them(seed):
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, 22) ** 1.5
    y = rng.choice(21, 1000, p=shares / shares.sum())
    probs = 0.7 * np.eye(21)[y] + 0.3 * rng.dirichlet([0.2] * 21, len(y))
    hidden = rng.normal(size=(21, 32))[y] + rng.normal(size=(len(y), 32))
    chosen = choosing.covering(probs, hidden, 50)
    assert len(set(chosen)) == 50
    assert len(set(y[chosen])) >= 19 > len(set(y[:50])) + 3


def test_copies_empty_texts_examples_and_fitted_texts_are_passed_over():
    clf = classifier(LABELS, examples={TEXTS[0]: ANSWERS[0]})
    texts = [None, "", TEXTS[0], TEXTS[1], TEXTS[1].upper(), TEXTS[2], TEXTS[40]]
    chosen = clf.most_informative(texts, 10)
    assert {texts[place].lower() for place in chosen} == {TEXTS[i].lower() for i in (1, 2, 40)}
    assert (len(chosen), clf.most_informative(texts, 2)) == (3, chosen[:2])
    assert clf.fit(TEXTS[:30], ANSWERS[:30], check=False).most_informative(texts, 10) == [6]
    assert len(clf.fit(TEXTS[:30]).most_informative(texts, 10)) == 3  # that fit had no answers
    assert clf.most_informative(["", None], 3) == clf.most_informative([], 3) == []


def test_the_model_reads_only_the_sample():
    done = []
    assert len(classifier(LABELS).most_informative(TEXTS, 5, sample=12, progress=done.append)) == 5
    assert sum(done) == pytest.approx(12)


@pytest.mark.parametrize(("n", "sample"), [(0, None), (5, 4), (10_001, None), (5, 10_001)])
def test_counts_out_of_range_are_refused(n, sample):
    with pytest.raises(sk.InputError, match=r"at least 1|cannot choose"):
        classifier(LABELS).most_informative(TEXTS, n, sample=sample)


def test_chosen_rows_give_no_error_bound():
    chosen = (clf := classifier(LABELS)).most_informative(TEXTS, 40)
    assert b"overjoyed" not in pickle.dumps(clf)
    assert any("overjoyed" in TEXTS[i] for i in chosen)
    with pytest.raises(sk.InputError, match="40 of these 40 were chosen"):
        clf.fit([TEXTS[i] for i in chosen], [ANSWERS[i] for i in chosen], max_error=0.2)
