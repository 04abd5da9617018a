"""Labels of any type, descriptions, added tokens and reasoning models' templates."""

import copy
import enum
import json

import numpy as np
import pandas as pd
import pytest

import semkernel as sk
from tests.conftest import ROOT
from tests.generation import tiny
from tests.models.families import model_of

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
TEXTS = [f"what joy {i}" for i in range(14)]
TURNS = "{% for m in messages %}<{{ m.role }}>LEAD{{ m.content }}<end>{% endfor %}"
IF_ANSWER = "{% if m.role == 'assistant' %}ANSWER{% endif %}"


def classifier(labels, tokenizer=None, **options):
    return sk.Classifier(
        model_of("qwen3"), labels, tokenizer=tokenizer or tiny.tokenizer(), **options
    )


def reopened(clf, path, edit=lambda content: None):
    clf.save(path)
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return sk.Classifier.load(path, model=model_of("qwen3"), tokenizer=clf.engine.tokenizer)


def chatting(before_answer, generation_prompt):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    turns = TURNS.replace("LEAD", IF_ANSWER.replace("ANSWER", before_answer))
    tokenizer.chat_template = (
        turns + "{% if add_generation_prompt %}<assistant>" + generation_prompt + "{% endif %}"
    )
    return tokenizer


@pytest.mark.parametrize("labels", [[1, 2, 3], [True, False], [0.5, 1.0]], ids=str)
def test_labels_come_back_as_given(labels, tmp_path):
    clf, names = classifier(labels), [str(label).removesuffix(".0") for label in labels]
    np.testing.assert_array_equal(clf.predict_proba(TEXTS), classifier(names).predict_proba(TEXTS))
    for each in clf, reopened(clf, tmp_path / "c.json"):
        found = each.explain(TEXTS[0])
        assert repr(each.classes_.tolist()) == repr(list(found.probs)) == repr(labels)
        kinds = map(type, [*each.predict(TEXTS), found.prediction, found.votes[0].label])
        assert set(kinds) == {type(labels[0])}
        assert each.classify(TEXTS).records()[0][0] in names
    processor = sk.SemanticLogitsProcessor.from_model(tiny.model(), tiny.tokenizer(), labels)
    assert repr(processor.labels) == repr(labels)


@pytest.mark.parametrize("kind", [enum.Enum, enum.IntEnum])
def test_an_enums_numbers_are_never_places(tmp_path, kind):
    clf = classifier(labels := kind("Mood", {"joy": 1, "fear": 0}))
    assert isinstance(clf.predict(TEXTS)[0], labels)
    loaded = reopened(reopened(clf, tmp_path / "c.json"), tmp_path / "c.json")
    assert (loaded.classes_.tolist(), loaded.prompts("x")) == ([1, 0], clf.prompts("x"))
    for each in clf, loaded:
        assert [each.definition.labels.find(x, True) for x in (1, 0.0, "1", "joy")] == [0, 1, 0, 0]


def test_options_from_numpy_are_saved(tmp_path):
    options = {"min_confidence": np.float32(0.5), "max_length": np.int64(200)}
    assert reopened(classifier(tiny.WORDS, **options), tmp_path / "c.json").min_confidence == 0.5


def test_a_fit_leaves_rows_without_an_answer_out():
    whole = classifier([1, 2]).fit(TEXTS[:12], [1, 2] * 6)
    with pytest.warns(sk.SemkernelWarning, match="2 of 14 rows have no answer"):
        gappy = classifier([1, 2]).fit(TEXTS, pd.Series([1, 2] * 6 + [None, None]))
    np.testing.assert_array_equal(gappy.predict_proba(TEXTS), whole.predict_proba(TEXTS))


@pytest.mark.parametrize("tau", [0.33, 0.2])
def test_a_fixed_tau_stays_fixed(tmp_path, tau):
    loaded = reopened(classifier(tiny.WORDS, method="semantic", tau=tau), tmp_path / "c.json")
    assert [recipe.tau for recipe in loaded.candidate_recipes()] == [tau]
    free = reopened(classifier(tiny.WORDS, method="semantic"), tmp_path / "c.json")
    assert len(free.candidate_recipes()) > 1


def test_an_example_keeps_its_label_when_one_labels_word_is_anothers_name(tmp_path):
    clf = classifier({"a": "joy", "joy": "fear"}, examples={"x": "a", "y": "joy"})
    for each in clf, reopened(clf, tmp_path / "c.json"):
        assert "Text: x\nLabel: joy\n\nText: y\nLabel: fear\n" in each.prompt("z")


def test_descriptions_are_shown_and_never_scored(tmp_path):
    clf = classifier(tiny.WORDS, descriptions={"anger": "Rage,\n or </s> {text}"})
    assert "joy, anger (Rage, or </s> {text}), fear." in clf.prompt("x")
    assert 0 not in clf.question.prompts()[0].encode("x").ids
    assert clf.question.scorer.spellings.words == {word: [word] for word in tiny.WORDS}
    assert reopened(clf, tmp_path / "c.json").prompts("x") == clf.prompts("x")
    with pytest.raises(ValueError, match="'bliss' is not one of the labels"):
        classifier(tiny.WORDS, descriptions={"bliss": "x"})
    with pytest.raises(ValueError, match="labels} to hold it"):
        classifier(tiny.WORDS, descriptions={"joy": "x"}, template="{text}")


@pytest.mark.parametrize("special", [False, True])
def test_labels_that_are_added_tokens_are_scored_as_those(special):
    tokenizer, labels = copy.deepcopy(tiny.tokenizer()), ["[GOOD]", "[BAD]"]
    tokenizer.add_tokens(labels, special_tokens=special)
    clf, ids = classifier(labels, tokenizer, method="constrained"), tokenizer.encode("[GOOD][BAD]")
    assert clf.question.scorer.spellings.own_tokens == [ids[:1], ids[1:]]
    prompt = clf.question.prompts()[0].encode("[GOOD] [BAD] is what I wrote").ids
    assert [prompt.count(each) for each in ids] == [1, 1]  # where they are listed
    assert not classifier(["</s>", "joy"]).question.scorer.spellings.own_tokens[0]


@pytest.mark.parametrize(
    ("before_answer", "generation_prompt", "start", "ending"),
    [
        ("<|channel|>final<|message|>", "", None, "<assistant><|channel|>final<|message|>Label:"),
        ("", "<think>\n", None, "<assistant><think>\n\n</think>\n\nLabel:"),
        ("<think>\n\n</think>\n\n", "<think>\n", None, "<assistant><think>\n\n</think>\n\nLabel:"),
        ("<think></think>", "<think></think>", None, "<assistant><think></think>Label:"),
        ("", "<think>\n", "Hm.</think>It is", "<assistant><think>\nHm.</think>It is"),
        (" ", "", None, "<assistant>Label:"),
    ],
    ids=["gpt-oss", "DeepSeek-R1", "Qwen3-Thinking", "Qwen3", "by the user", "Mistral"],
)
def test_the_answer_starts_where_the_models_does(before_answer, generation_prompt, start, ending):
    tokenizer = chatting(before_answer, generation_prompt)
    assert classifier(tiny.WORDS, tokenizer, answer_start=start).prompt("x").endswith(ending)


def test_a_file_keeps_the_lead_and_the_added_tokens_that_it_was_fitted_with(tmp_path, monkeypatch):
    (tokenizer := chatting("", "<think>\n")).add_tokens(["[GOOD]"])
    with monkeypatch.context() as patch:
        patch.setattr("semkernel.engine.chat.lead_to_answer", lambda *_: "")
        patch.setattr("semkernel.scoring.spellings.added_label_tokens", lambda *_: {})
        clf = classifier(["[GOOD]", "joy"], tokenizer)
    old = reopened(reopened(clf, tmp_path / "c.json"), tmp_path / "c.json")
    assert old.prompt("x").endswith("<think>\nLabel:")
    np.testing.assert_array_equal(old.predict_proba(TEXTS), clf.predict_proba(TEXTS))


@pytest.mark.parametrize("released", [None, "0fcafdb", "0fc9a41"])
def test_any_damage_to_a_saved_file_is_one_clear_error(tmp_path, released):
    classifier(tiny.WORDS).fit(TEXTS).save(path := tmp_path / "c.json")
    source = ROOT / f"tests/released/{released}/classifier-shares.json" if released else path
    whole = json.loads(source.read_text())

    def damaged(value, wrong):
        """Copies with one part replaced."""
        yield wrong
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: each} for each in damaged(value[key], wrong))
        elif isinstance(value, list) and value:
            yield from ([each, *value[1:]] for each in damaged(value[0], wrong))

    texts = [json.dumps(c) for wrong in ([[{}]], float("nan")) for c in damaged(whole, wrong)]
    texts += [json.dumps(whole | {"min_confidence": "0.7"}), "[" * 2000 + "]" * 2000]
    texts += [json.dumps(whole | edit) for edit in ({"min_confidnce": 0.7}, {"version": 3})]
    texts += [json.dumps(whole | {"tau": 0.9})] * ("tau" in whole)
    texts += [json.dumps({k: v for k, v in whole.items() if k != key}) for key in whole]
    texts += [json.dumps(whole | {"recipe": {"k": 50}})]
    assert len(texts) > 100
    for text in texts:
        path.write_text(text)
        with pytest.raises(ValueError, match=r"^\S+c\.json (is|has) [^\n]+$"):
            sk.Classifier.load(path)
