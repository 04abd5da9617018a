"""The open prompt's vote, the shortlist and their pooling, mostly on random models."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.engine import earlier, pooling
from semkernel.engine.pooling import Opinion
from tests.classifier.test_classifier import make
from tests.conftest import SMOL, T5
from tests.generation import tiny
from tests.scoring.brute_force import BruteForce

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
_PARTS = ["joy", "anger", "fear", "card", "lost", "found"]
MANY = [" ".join(each) for each in itertools.permutations(_PARTS, 2)][::2]
INTENTS = {
    "WEATHER_FORECAST": "will it rain tomorrow in Leeds",
    "PLAY_MUSIC": "put on some jazz songs",
    "SET_ALARM": "wake me up at six with an alarm",
    "BOOK_FLIGHT": "i need a plane ticket to Rome",
    "ORDER_PIZZA": "get me a large pepperoni pizza",
    "TELL_JOKE": "say something funny, a joke",
    "CALL_TAXI": "i want a cab to the station",
    "SEND_EMAIL": "write an email to my boss",
    "BANK_BALANCE": "how much money is in my bank account",
    "COOKING_RECIPE": "how do i cook lasagne",
}


def classifier(labels, kind="qwen3", **options):
    return sk.Classifier(tiny.model(kind), labels, tokenizer=tiny.tokenizer(), **options)


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
@pytest.mark.parametrize("labels", [tiny.TANGLED, MANY], ids=["listed", "shortlisted"])
def test_it_is_the_method_of_the_manual(labels, kind):
    clf = classifier(labels, kind, prune=0, descriptions={labels[1]: "what joy"})
    encode, oracle = tiny.tokenizer().encode, BruteForce(tiny.model(kind), tiny.tokenizer(), labels)
    oracle.tau = 0.2

    def response(*texts):
        return oracle.response(encode(clf.prompts(text)[1]) for text in texts)

    said = torch.stack([response(x, *["what joy"] * (x == labels[1])) for x in labels])
    table = oracle.table_of(said.T, response("..."))
    of_labels = said.sqrt() @ table + 0.0015
    from_others = (of_labels.prod(0) / of_labels.diag()) ** (1 / (len(labels) - 1))
    texts = [*tiny.TEXTS, "what joy " * 50]
    for text, found in zip(texts, clf.predict_proba(texts), strict=True):
        votes = response(text).sqrt() @ table + 0.0015
        vote = (votes / (from_others * of_labels.diag()) ** (24 / (24 + len(labels)))) ** 4
        vote /= vote.sum()
        shown = vote.topk(5).indices if len(labels) > 8 else torch.arange(len(labels))
        own, prompt = [labels[i] for i in shown], clf.prompt(text)
        assert ", ".join(own) + "." in prompt.replace(" (what joy)", "")
        whole = oracle.begun(encode(prompt), shown.tolist(), recased=len(labels) <= 8)
        listed = vote.index_put((shown,), whole / whole.sum() * vote[shown].sum())
        weight = 30 * (len(shown) - 1) ** 2 * ((votes - 0.0015) / of_labels.diag()).max() ** 3
        weight *= ((of_labels.diag() / from_others).log().mean() / 0.8).clamp(max=1) ** 3
        expected = listed / (1 - listed.max()) ** 2 + weight * vote
        np.testing.assert_allclose(found, expected / expected.sum(), atol=1e-5, rtol=1e-3)


def test_the_order_of_many_labels_never_matters():
    shuffled = random.Random(0).sample(MANY, len(MANY))
    one, other = (classifier(labels, other="other") for labels in (MANY, shuffled))
    assert one.prompts("what joy") == other.prompts("what joy")
    assert ", other." in one.prompt("what joy")
    columns = [*map(shuffled.index, MANY), -1]
    expected = one.predict_proba(tiny.TEXTS)
    np.testing.assert_allclose(other.predict_proba(tiny.TEXTS)[:, columns], expected, atol=1e-6)


def test_the_most_labels_fit_a_short_context_and_are_saved(tmp_path):
    labels = [" ".join(each) for each in itertools.product(_PARTS, repeat=4)][:1024]
    clf = classifier(labels, max_length=200)
    probs = clf.predict_proba(["what joy", ""])
    assert probs[0].sum() == pytest.approx(1)
    assert np.isnan(probs[1]).all()
    clf.save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json", model=tiny.model(), tokenizer=tiny.tokenizer())
    np.testing.assert_allclose(loaded.predict_proba(["what joy"]), probs[:1], atol=1e-6)


@pytest.mark.parametrize("labels", [tiny.TANGLED, MANY], ids=["listed", "shortlisted"])
@pytest.mark.parametrize("options", [{}, {"other": "other"}, {"template": "{text} So."}], ids=str)
def test_the_explanation_adds_up_to_the_probabilities(labels, options):
    clf = pickle.loads(pickle.dumps(classifier(labels, **options)))
    found = clf.explain("what joy")
    totals = found.to_frame().groupby("label")["share"].sum().to_dict()
    assert totals == pytest.approx(found.probs, abs=1e-5)
    assert [each.prompt for each in found.prompts[:2]] == clf.prompts("what joy")


def test_progress_counts_each_text_once():
    done = []
    classifier(MANY).classify([*tiny.TEXTS, ""], progress=done.append)
    assert sum(done) == pytest.approx(4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["responses"]["labels"].pop(), "fitted to 2 labels"),
        (lambda c: c["responses"]["blank"].update({"9999": 0.5}), "no token 9999"),
        (lambda c: c["responses"]["blank"].update({"7": -1.0}), "greater than 0"),
        (lambda c: c.update(responses=None), "lacks its responses"),
    ],
)
def test_damaged_responses_are_refused(damage, message, tmp_path):
    classifier(tiny.WORDS).save(path := tmp_path / "c.json")
    damage(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(sk.InputError, match=message):
        sk.Classifier.load(path, model=tiny.model(), tokenizer=tiny.tokenizer())


def test_a_sure_listed_prompt_is_kept_and_a_silent_one_leaves_it_to_the_vote():
    listed = torch.tensor([[[1.0, 0, 0], [0, 0, 0], [0.5, 0.5, 0]]]).log()
    vote = Opinion(torch.tensor([[0, 1.0, 3]]).expand(3, -1), torch.zeros(3))
    pooled = pooling.with_opinions(listed, [vote], None, None).logsumexp(0).softmax(-1)
    np.testing.assert_allclose(pooled, [[1, 0, 0], [0, 0.25, 0.75], [0.25, 0.375, 0.375]])


def test_the_earlier_pooling_counts_what_a_token_has_over_the_last_that_a_server_showed():
    shown = torch.tensor([[0.5, 0.2, 0.1, *[0] * 60]]).log()
    found = earlier.above_rank(earlier.Evidence(shown, torch.zeros(1, 2), True))
    np.testing.assert_allclose(found.logits.exp()[0, :4], [0.4, 0.1, 0, 0], atol=1e-6)


@pytest.mark.hub
@pytest.mark.parametrize("name", [T5, SMOL])
def test_a_small_model_tells_many_intents_that_are_written_as_code(name):
    clf = make(name, list(INTENTS))
    assert (clf.predict(INTENTS.values()) == list(INTENTS)).mean() >= 0.8
    voters = {vote.token.strip().lower() for vote in clf.explain("will it rain").prompts[1].votes}
    assert "rain" in voters


@pytest.mark.hub
@pytest.mark.parametrize("kind", ["descriptions", "examples"])
def test_descriptions_and_examples_shape_the_vote(kind):
    about = {"team red": "weather and rain", "team blue": "pizza and food"}
    for meanings in about, dict(zip(about, reversed(about.values()), strict=True)):
        given = meanings if kind == "descriptions" else {t: x for x, t in meanings.items()}
        [best, *_] = (
            make(T5, list(about), **{kind: given}).explain("I ate a pizza").prompts[1].votes
        )
        assert meanings[best.label] == "pizza and food"


@pytest.mark.hub
def test_the_judge_shortlists_many_options_in_any_order():
    judge, names = sk.Judge(T5), list(INTENTS)
    asked = {
        n: {"type": "choice", "instructions": "What does the user want?", "criteria": each}
        for n, each in enumerate([names, names[::-1]])
    }
    answers = judge.ask_batch(list(INTENTS.values()), asked)
    assert np.mean([each[0]["choice"] == x for each, x in zip(answers, names, strict=True)]) >= 0.8
    for each in answers:
        assert each[0]["probabilities"] == pytest.approx(each[1]["probabilities"], abs=1e-4)
    assert judge.prompt("will it rain", asked[0]).count("\n- ") == 5
