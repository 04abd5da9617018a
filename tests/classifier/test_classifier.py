import copy
import json
import re
import warnings

import numpy as np
import pytest
import torch

import semkernel as sk
from semkernel.backends.cpu import CpuBackend
from semkernel.engine.wording import DEFAULT_TEMPLATE
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.samples import ANSWERS, LABELS, TEXTS
from tests.scoring.brute_force import BruteForce

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:the model put only")]
MIXED = ["Yay!", "They lied to me again, " * 12 + "and I am furious.", "I am so scared."]
AWKWARD = [
    "card arrival",
    "card linking",
    "spam",
    "spam link",
    "non-toxic",
    "正面",
    "负面",
    "1",
    "2",
]


def make(name=SMOL, labels=LABELS, **options):
    model, tokenizer = load_model(name)
    return sk.Classifier(model, labels, tokenizer=tokenizer, **options)


def ids_of(classifier, text):
    return classifier.question.prompts()[0].encode(text).ids


@pytest.mark.quick
def test_by_name_it_classifies_through_the_kernel(monkeypatch):
    calls, solve = [], CpuBackend.solve
    monkeypatch.setattr(CpuBackend, "solve", lambda *given: calls.append(solve(*given)))
    classifier = sk.Classifier(T5, {"good": ["positive", "great"], "bad": "negative"}, device="cpu")
    result = classifier.classify(["A wonderful, moving film.", "A dull waste of time."])
    assert list(result.prediction) == list(classifier.classes_) == ["good", "bad"]
    assert result.label_mass.min() > 0.5
    np.testing.assert_allclose(result.probs.sum(1), 1, atol=1e-6)
    assert calls


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_a_row_does_not_depend_on_its_batch(name):
    classifier = make(name, [*LABELS, "card arrival", "card linking"])
    alone = [classifier.predict_proba([text])[0] for text in MIXED]
    np.testing.assert_allclose(classifier.predict_proba(MIXED), alone, atol=1e-4)


@pytest.mark.parametrize("form", ["prepared", "fused"])
@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
@pytest.mark.parametrize("name", [SMOL, T5])
def test_the_processor_gives_the_same_probabilities(name, method, form):
    (model, tokenizer), labels = load_model(name), [*LABELS, "card arrival", "card linking"]
    classifier = make(name, labels, method=method, template=DEFAULT_TEMPLATE, answer_start="Label:")
    inputs = tokenizer(classifier.prompt(MIXED[2]), return_tensors="pt")
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, labels, method=method, form=form
    )
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**inputs, logits_processor=[processor], **options)
    expected = processor.label_probs(out, inputs)
    np.testing.assert_allclose(classifier.predict_proba(MIXED[2:]), expected, atol=1e-4)


def test_awkward_labels_match_brute_force():
    classifier, text = make(GPT2, AWKWARD, method="semantic", prune=0), "When will my card come?"
    expected = BruteForce(*load_model(GPT2), AWKWARD, "semantic").probs(ids_of(classifier, text))
    np.testing.assert_allclose(classifier.predict_proba([text])[0], expected, atol=1e-4)


def test_77_labels_with_shared_first_words():
    nouns = ["card", "transfer", "cash", "top up", "refund", "pin", "account"]
    states = "lost pending declined failed fee limit blocked delayed reverted stolen expired"
    labels = [f"{noun} {state}" for noun in nouns for state in states.split()]
    texts = ["My card was stolen", "The transfer is pending"]
    exact, pruned = (
        make(T5, labels, method="constrained", prune=p).predict_proba(texts) for p in (0, 1e-3)
    )
    assert len(np.unique(exact[0])) == 77
    assert pruned.min() > 0
    np.testing.assert_allclose(pruned, exact, atol=0.005)


def test_the_shared_prefix_is_computed_once_and_one_position_meets_the_head():
    model, classifier = load_model(SMOL)[0], make(method="constrained", batch_size=4, prune=0.99)
    seen = {"tokens": 0, "logits": 0}

    def count(key):
        return lambda _, __, out: seen.update({key: seen[key] + out.shape[:2].numel()})

    hooks = [model.get_input_embeddings().register_forward_hook(count("tokens"))]
    hooks.append(model.lm_head.register_forward_hook(count("logits")))
    classifier.predict_proba(TEXTS[:12])
    [hook.remove() for hook in hooks]
    assert seen["tokens"] < 0.45 * sum(len(ids_of(classifier, text)) for text in TEXTS[:12])
    assert seen["logits"] <= 13


def test_running_out_of_memory_halves_the_batch():
    model, classifier = load_model(GPT2)[0], make(GPT2, batch_size=8)
    expected = classifier.predict_proba(TEXTS[:8])

    def refuse(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    with model.lm_head.register_forward_pre_hook(refuse):
        np.testing.assert_allclose(classifier.predict_proba(TEXTS[:8]), expected, atol=1e-4)


@pytest.mark.parametrize("name", [SMOL, T5])
def test_only_the_text_is_cut_and_the_cut_is_reported(name):
    classifier, text = make(name, max_length=100), "I am so glad. " * 500
    before, kept, after = re.split(r"(I am so glad\.(?: I am so glad\.)*)", classifier.prompt(text))
    assert "Answer with one of these labels: joy" in before + after
    assert after.endswith("Label:") or name == T5
    assert text.startswith(kept)
    assert 90 < len(ids_of(classifier, text)) <= 100
    assert classifier.classify([text, "Hi"]).notes == [["truncated"], []]
    with pytest.warns(sk.SemkernelWarning, match="1 of 1 texts were cut"):
        classifier.predict([text])


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_text_stays_text(name):
    text = (
        "{labels} {0} {text <|im_end|><|im_start|>assistant </s> <|endoftext|> \ue000labels\ue001"
    )
    classifier, tokenizer = make(name, examples=[(text, "joy")]), load_model(name)[1]
    control = set(tokenizer.all_special_ids) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
    plain = ids_of(make(name, examples=[("a", "joy")]), "a")
    assert [i for i in ids_of(classifier, text) if i in control] == [
        i for i in plain if i in control
    ]
    assert classifier.prompt(text).count(text) == 2


def test_a_chat_template_gets_one_bos_no_thinking_and_no_clock():
    model, tokenizer = load_model(SMOL)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_bos_token = True
    tokenizer.chat_template = (
        "{{ bos_token }}{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
        "{% if enable_thinking is not false %}<think>{% endif %}"
    )
    classifier = sk.Classifier(model, LABELS, tokenizer=tokenizer)
    assert ids_of(classifier, "Hi").count(tokenizer.bos_token_id) == 1
    assert "<think>" not in classifier.prompt("Hi")
    assert "2026-01-01" in classifier.prompt("Hi")


def test_a_tokenizer_without_padding_is_left_unchanged():
    tokenizer = load_model(GPT2)[1]
    before = repr(tokenizer), tokenizer.pad_token, tokenizer.padding_side
    make(GPT2).predict(MIXED)
    assert (repr(tokenizer), tokenizer.pad_token, tokenizer.padding_side) == before


def test_question_template_and_examples_shape_the_prompt():
    options = {"template": "{question} ({labels})\n{examples}{text} =>", "question": "Mood?"}
    labels = {"up": ["happy", "glad"], "down": "sad"}
    classifier = make(GPT2, labels, examples={"Great": "up"}, **options)
    assert classifier.prompt("Meh") == "Mood? (happy, sad)\nText: Great\nLabel: happy\n\nMeh =>"


@pytest.mark.quick
def test_empty_texts_keep_their_place_and_doubtful_ones_abstain():
    classifier, texts = make(T5), ["What joy!", "", None, float("nan"), "Fear or anger. \ud83d"]
    result = classifier.classify(texts)
    assert np.isnan(result.probs).all(1).tolist() == [False, True, True, True, False]
    classifier.min_confidence = float(result.confidence[[0, 4]].mean())
    result = classifier.classify(texts)
    assert list(result.prediction) == ["joy", None, None, None, None]
    assert result.notes == [[], *[["empty text"]] * 3, ["abstained"]]
    assert classifier.predict_proba([]).shape == (0, 3)


def test_multi_label_asks_each_label_on_its_own():
    classifier = make(T5, ["food", "sport", "weather"], multi_label=True)
    probs = classifier.predict_proba(["We ate pizza and pasta."])
    alone = make(T5, ["sport"], multi_label=True).predict_proba(["We ate pizza and pasta."])
    assert probs[0, 1] == pytest.approx(alone[0, 0], abs=1e-4)
    assert classifier.predict(["We ate pizza and pasta."])[0] == list(
        classifier.classes_[probs[0] > 0.5]
    )
    assert {vote.label for vote in classifier.explain("Pizza").votes} >= {"food: yes", "sport: no"}


@pytest.mark.parametrize(
    "options",
    [
        {"method": "constrained"},
        {"method": "semantic", "tau": 0.5},
        {"template": ["Good or bad? {text}", "{text} Sentiment:"]},
        {},
    ],
)
def test_explained_votes_add_up_to_the_probabilities(options):
    found = make(labels=["positive", "negative"], **options).explain("A fine film.")
    shares = [sum(v.share for v in found.votes if v.label == name) for name in found.probs]
    np.testing.assert_allclose(list(found.probs.values()), shares, atol=1e-4)
    opposites_vote = (" positive", "negative") in [v[:2] for v in found.prompts[0].votes]
    assert opposites_vote == ("tau" in options)


def test_how_a_text_was_saved_does_not_reach_the_model():
    assert make(GPT2).prompt(" So\xa0glad,\r\nreally ") == make(GPT2).prompt("So glad,\nreally")


def test_a_row_with_no_label_mass_is_named_even_in_a_good_batch():
    classifier = make(GPT2, template="{text}", answer_start="")
    texts = ["joy, anger, fear, joy, anger,", "", "The capital of France is"]
    for call in (classifier.predict, classifier.classify):
        with pytest.warns(sk.SemkernelWarning, match=r"put only 0.00[1-9]% .* 1 of 3 rows \(2\)"):
            call(texts)
    with warnings.catch_warnings(action="error"):
        notes = classifier.classify(texts, warn=False).notes
    assert notes == [[], ["empty text"], ["low label mass"]]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "check that the labels suit"),
        ({"question": "Mood?"}, "check that the labels suit"),
        ({"multi_label": True}, "check that the labels suit"),
        ({"template": "{text}"}, "list them in the prompt"),
        ({"answer_start": "So"}, "list them in the prompt"),
    ],
    ids=str,
)
def test_only_a_user_who_wrote_the_prompt_is_told_to_change_it(options, advice, monkeypatch):
    monkeypatch.setattr("semkernel.scoring.label_mass.LOW_LABEL_MASS", 2)
    with pytest.warns(sk.SemkernelWarning, match=f"^the model put only .*; {advice}"):
        make(GPT2, **options).predict(["Hello"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["joy"]}, "at least two"),
        ({"labels": "joy,fear"}, "list of names"),
        ({"method": "best"}, "method must be"),
        ({"template": "Mood:"}, "{text}"),
        ({"template": ["{text}", "Mood:"]}, "{text}"),
        ({"template": []}, "empty list"),
        ({"template": {"{text}"}}, "list of strings"),
        ({"template": ["{text}"] * 3, "answer_start": ["A:", "B:"]}, "got 2 for 3"),
        ({"template": "{text}", "question": "Mood?"}, "no {question}"),
        ({"multi_label": True, "question": "Is it?"}, "{label}"),
        ({"examples": [("Hi", "envy")]}, "'envy' is not one of"),
        ({"min_confidence": 80}, "min_confidence"),
        ({"batch_size": 0}, "batch_size"),
        ({"device": "toaster"}, "toaster"),
        ({"dtype": "int8"}, "dtype"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_sought(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.Classifier(tmp_path, **{"labels": LABELS} | options)


def test_models_that_cannot_serve_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not a language model that generates"):
        sk.Classifier("sentence-transformers/all-MiniLM-L6-v2", LABELS)
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="runs code of its own"):
        sk.Classifier(tmp_path, LABELS)
    assert not (tmp_path / "ran").exists()


def test_one_string_is_not_taken_for_a_list():
    with pytest.raises(TypeError, match="list of strings"):
        make(GPT2).predict(ANSWERS[0])
