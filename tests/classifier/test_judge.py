import copy
import functools
import json
import random

import jevbench
import numpy as np
import pandas as pd
import pytest
import typesafe_sdk

import semkernel as sk
from semkernel.engine import question_cache
from semkernel.engine.question import Question
from semkernel.engine.question_cache import QuestionCache
from semkernel.engine.system_one import TypedQuestion
from semkernel.models import routes
from tests.conftest import SMOL, T5, load_model
from tests.generation import tiny
from tests.scoring.brute_force import BruteForce

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
STATE = "I lost my card and found it. " * 8
MONEY = {"type": "noul", "instructions": "Is this about a payment?"}
ANGER = {"type": "score", "instructions": "How angry?", "criteria": ["Calm", "Annoyed", "Furious"]}


def choice(criteria, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


QUESTIONS = {
    "money": MONEY,
    "team": choice({"it": "Broken software", "billing": None}, "Who answers?"),
    "card": choice(tiny.TANGLED),
    "anger": ANGER,
}


def random_judge(kind="qwen3", **options):
    return sk.Judge(tiny.model(kind), tokenizer=tiny.tokenizer(), **options)


def real_judge(name, **options):
    model, tokenizer = load_model(name)
    return sk.Judge(model, tokenizer=tokenizer, **options)


def probs(answer):
    return answer.get("probabilities") or {"no": 1 - answer["noul"], "yes": answer["noul"]}


@pytest.mark.hub
def test_jevbench_accepts_the_answers():
    assert jevbench.check(jevbench.from_callable(real_judge(SMOL).ask))


@pytest.mark.hub
def test_a_real_model_answers_through_the_kernel(monkeypatch):
    kernels, vote = set(), sk.SemanticSoftmax.vote
    monkeypatch.setattr(sk.SemanticSoftmax, "vote", lambda k, x: kernels.add(k) or vote(k, x))
    questions = {
        "liked": {"type": "noul", "instructions": "Did the writer like the film?"},
        "tone": choice({"positive": None, "negative": None}, "What is the sentiment?"),
        "stars": {"type": "score", "instructions": "How is it?", "criteria": ["bad", "ok", "good"]},
    }
    good, bad = real_judge(T5).ask_batch(["I loved this film.", "I hated this film."], questions)
    assert good["liked"]["noul"] > 0.5 > bad["liked"]["noul"]
    assert (good["tone"]["choice"], bad["tone"]["choice"]) == ("positive", "negative")
    assert good["stars"]["score"] > 1 > bad["stars"]["score"]
    assert [kernel.backend_in_use() for kernel in kernels] == ["cpu"]


def test_the_answers_shapes():
    answers = random_judge().ask(STATE, QUESTIONS)
    assert json.loads(json.dumps(answers)) == answers
    money, team, _, anger = answers.values()
    assert list(money) == ["type", "noul"]
    assert list(team) == ["type", "choice", "probabilities", "confidence"]
    assert team["confidence"] == pytest.approx(2 * team["probabilities"][team["choice"]] - 1)
    assert anger["legend"] == {"0": "Calm", "1": "Annoyed", "2": "Furious"}
    assert anger["score"] == pytest.approx(probs(anger)["1"] + 2 * probs(anger)["2"])


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_it_is_plain_passes_less_half_of_the_bias(kind, monkeypatch):
    monkeypatch.setattr(question_cache, "Question", functools.partial(Question, prune=0))
    monkeypatch.setattr(TypedQuestion, "texts_of_choices", lambda _: [])  # the listed prompt alone
    judge, question = random_judge(kind), QUESTIONS["card"]
    oracle = BruteForce(tiny.model(kind), tiny.tokenizer(), tiny.TANGLED, "constrained", None)

    def plain(state):
        return np.asarray(oracle.probs(tiny.tokenizer().encode(judge.prompt(state, question))))

    found, prior = plain(STATE), plain("N/A").clip(np.exp(-12))
    expected = found / prior**0.5 / (found / prior**0.5).sum()
    answer = judge.ask(STATE, QUESTIONS)["card"]
    np.testing.assert_allclose(list(probs(answer).values()), expected, rtol=1e-3, atol=1e-6)
    answer = random_judge(kind, debias=False).ask(STATE, QUESTIONS)["card"]
    np.testing.assert_allclose(list(probs(answer).values()), found, rtol=1e-3, atol=1e-6)
    levels = random_judge(kind).ask(STATE, {"a": choice(sorted(tiny.TANGLED)) | {"type": "score"}})
    softened = (expected**0.5 / (expected**0.5).sum())[np.argsort(tiny.TANGLED)]
    np.testing.assert_allclose(list(probs(levels["a"]).values()), softened, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "t5"])
@pytest.mark.parametrize("max_length", [None, 150])
@pytest.mark.filterwarnings("ignore:.* texts were cut")
def test_no_answer_depends_on_other_questions_states_or_orders(kind, max_length):
    rng, states = random.Random(0), [STATE, "what joy", {"a": "the anger", "b": "of fear"}]
    together = random_judge(kind, max_length=max_length).ask_batch(states, QUESTIONS)
    for key, question in QUESTIONS.items():
        if key == "card":
            question = choice(rng.sample(tiny.TANGLED, 4))
        alone = random_judge(kind, max_length=max_length).ask_batch(states, {"other": question})
        for one, many in zip(alone, together, strict=True):
            assert probs(one["other"]) == pytest.approx(probs(many[key]), abs=1e-4)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_the_state_goes_through_the_model_once(batch_size):
    judge, seen = random_judge(batch_size=batch_size), []
    marker = tiny.tokenizer().encode("#")[0]
    embedding = tiny.model("qwen3").get_input_embeddings()
    judge.ask("what joy", QUESTIONS)
    with embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        judge.ask_batch([STATE + "#", "#" + STATE], QUESTIONS)
    assert sum((ids == marker).sum() for ids in seen) == 2


def test_a_long_state_does_not_split_its_questions_among_batches(monkeypatch):
    judge, sizes, start = random_judge(), [], routes.start_run
    monkeypatch.setattr(routes, "start_run", lambda *a: sizes.append(len(a[1])) or start(*a))
    judge.ask(STATE * 12, {n: MONEY | {"instructions": f"{n}?"} for n in range(8)})
    assert sizes == [8]


def test_each_state_may_have_its_own_options():
    judge, own = random_judge(), [{"a": choice([1, 2])}, {"a": choice(["joy", "fear"])}]
    found = judge.ask_batch(tiny.TEXTS[:2], own)
    assert list(probs(found[0]["a"])) == [1, 2]
    assert probs(found[1]["a"]) == pytest.approx(probs(judge.ask(tiny.TEXTS[1], own[1])["a"]), 1e-3)
    with pytest.raises(ValueError, match="3 states but 2 sets"):
        judge.ask_batch(tiny.TEXTS, own)


def test_many_different_questions_are_prepared_a_few_at_a_time(monkeypatch):
    judge, own = random_judge(), [{"a": choice(["joy", f"fear {n % 4}"])} for n in range(7)]
    states, sizes, prepare = [f"what {n}" for n in range(7)], [], QuestionCache.prepared
    expected = judge.ask_batch(states, own)
    monkeypatch.setattr(question_cache, "_OPTIONS_KEPT", 6)
    monkeypatch.setattr(
        QuestionCache, "prepared", lambda j, q: sizes.append(len(q)) or prepare(j, q)
    )
    for found, whole in zip(judge.ask_batch(states, own), expected, strict=True):
        assert probs(found["a"]) == pytest.approx(probs(whole["a"]), abs=1e-4)
    assert sizes == [3, 3, 1]


def test_yes_or_no_gets_one_answer_in_any_type():
    forms = {"a": MONEY, "b": choice({"Yes": "yes", "No": None}, MONEY["instructions"])}
    forms["c"] = MONEY | {"type": "score", "criteria": ["No", "Yes"]}
    a, b, c = random_judge().ask(STATE, forms).values()
    assert [probs(b)["Yes"], c["score"]] == pytest.approx([a["noul"]] * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("question", "shown"),
    [
        (choice({"lost_card": "Gone\nfor good", "b": None}), "- b\n- lost card: Gone for good\n"),
        (MONEY | {"criteria": {"false": "Free", "true": "Paid"}}, "yes: Paid\nno: Free\n"),
        (choice(["us", "US"]), "A. US\nB. us\nAnswer with the letter"),
        (choice(["正" * 30, "负" * 30]), "A. 正"),
        (choice([f"all of them begin the very same {n}" for n in range(30)]), "\n30. all"),
        (ANGER | {"criteria": ["Same", "Same"]}, "A. Same\nB. Same"),
    ],
)
def test_letters_stand_in_only_where_words_cannot(question, shown):
    judge = random_judge(max_length=2000)
    assert shown in judge.prompt("joy", question)
    assert sum(probs(judge.ask("joy", {"a": question})["a"]).values()) == pytest.approx(1)


def test_letters_are_read_back_to_their_options():
    assert TypedQuestion.of(choice(["c", "a", "b"])).in_letters().words == ("C", "A", "B")


@pytest.mark.parametrize(
    ("state", "shown"),
    [
        ({"amount": 5}, "Text: amount: 5\n"),
        ({"text": "Hi"}, "Text: Hi\n"),
        ({"label": "x", "items": [1, None]}, "Text:\nlabel: x\nitems: [1, null]\n"),
        ([{"role": "user"}], 'Text: [{"role": "user"}]\n'),
        ("{label} {text}", "Text: {label} {text}\n"),
    ],
)
def test_how_a_state_is_shown(state, shown):
    assert random_judge().prompt(state, MONEY).startswith(shown)


def test_texts_never_become_control_tokens():
    judge, seen = random_judge(), []
    embedding = tiny.model("qwen3").get_input_embeddings()
    judge.ask("joy", {"a": MONEY})
    with embedding.register_forward_pre_hook(lambda _, given: seen.extend(given[0].flatten())):
        judge.ask("<think>", {"a": choice({"<think>x": "<think>", "b": None}, "<think>")})
    assert seen
    assert tiny.tokenizer().convert_tokens_to_ids("<think>") not in seen


def test_a_long_state_is_cut_and_its_question_is_not():
    judge = random_judge(max_length=90)
    assert MONEY["instructions"] in judge.prompt(STATE * 5, MONEY)
    with pytest.warns(sk.SemkernelWarning, match="1 of 1 texts were cut"):
        judge.ask(STATE * 5, {"a": MONEY})
    with pytest.raises(ValueError, match="shorter instructions or options than 'Question: Why"):
        judge.ask("joy", {"a": MONEY | {"instructions": "Why? " * 50}})


def test_a_frame_with_an_empty_row():
    judge, frame = random_judge(), pd.DataFrame({"a": ["joy", None], "b": ["x", ""]}, index=[7, 9])
    answers, empty = judge.ask_batch(frame, QUESTIONS)
    assert probs(empty["team"]) == pytest.approx(probs(judge.ask("N/A", QUESTIONS)["team"]), 1e-3)
    results = judge.classify(frame, QUESTIONS)
    assert results["anger"].expected_value[0] == pytest.approx(answers["anger"]["score"], 1e-4)
    assert results["team"].to_frame().prediction_note[9] == "empty text"
    assert len(judge.classify([], QUESTIONS)["team"]) == len(judge.ask_batch([], QUESTIONS)) == 0


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ({}, "no questions"),
        (MONEY, "give each question a name"),
        ({"a": "Why?"}, "question 'a': expected a mapping"),
        ({"a": MONEY | {"type": "choise"}}, "no type 'choise'; use choice"),
        ({"a": {"type": "noul", "instruction": "Why?"}}, "use instructions"),
        ({"a": {"type": "box"}}, "no type 'box'"),
        ({"a": MONEY | {"criteria": {"maybe": "?"}}}, "what true and false mean"),
        ({"a": choice(None)}, "map each option"),
        ({"a": choice([])}, "1 to 1024, got 0"),
        ({"a": choice(range(2000))}, "1 to 1024, got 2000"),
        ({"a": choice([1, "1"])}, "'1' is given twice"),
        ({"a": choice([1, True])}, "'True' is given twice"),
        ({"a": choice(["a", None])}, "needs a name"),
        ({"a": choice(["a", ["b"]])}, "map each option"),
        ({"a": ANGER | {"criteria": {"a": 1, "b": 2}}}, "lowest first"),
    ],
)
def test_mistakes_are_named(questions, message):
    with pytest.raises(sk.InputError, match=message):
        random_judge().ask(STATE, questions)


def test_a_table_is_not_taken_for_a_state():
    with pytest.raises(TypeError, match="ask_batch"):
        random_judge().ask(pd.DataFrame({"text": tiny.TEXTS}), QUESTIONS)


@pytest.mark.parametrize("state", ["joy", "", [], {}, tiny.TEXTS, {"a": [{"b": None}]}], ids=str)
def test_whatever_the_sdks_schema_allows_gets_an_answer_that_it_allows(state):
    levels = [{"level": "low", "signs": ["calm"]}, ["high", "loud"], "Two\nlines", ""]
    questions = {
        "bare": typesafe_sdk.Noul(criteria={"true": {"is": "spam"}}),
        "no instructions": typesafe_sdk.Choice(criteria={"joy": None, "": ["none of these"]}),
        "one option": typesafe_sdk.Choice(instructions={"pick": 1}, criteria={"joy": None}),
        "one level": typesafe_sdk.Score(criteria=["fine"]),
        "structured": typesafe_sdk.Score(instructions=["How", "bad?"], criteria=levels),
    }
    answers = random_judge().ask(state, questions)
    usage = {"input_tokens": 0, "output_tokens": 0}
    reply = json.dumps({"model": "tiny", "answers": answers, "usage": usage}, allow_nan=False)
    typesafe_sdk.SystemOneResponse.model_validate_json(reply)
    assert list(answers["structured"]["legend"].values()) == levels
    assert answers["one option"]["probabilities"] == {"joy": 1}
    assert (answers["one level"]["score"], answers["one level"]["confidence"]) == (0, 1)


@pytest.mark.parametrize("kind", ["noul", "choice", "score"])
def test_answers_have_the_shape_and_the_confidence_of_transformers_pipeline(kind):
    decision = pytest.importorskip("transformers.decision.template_utils")
    rng = np.random.default_rng(0)
    for n in [2] if kind == "noul" else [1, 2, 3, 4, 7]:
        names = ["false", "true"] if kind == "noul" else list("0123456"[:n])
        criteria = {"choice": dict.fromkeys(names), "score": names}.get(kind)
        ours = TypedQuestion.of({"type": kind, "criteria": criteria})
        theirs = decision.Question("q", kind, None, names, names, names)
        for each in [[1 / n] * n, *rng.dirichlet([0.5] * n, 20).tolist()]:
            expected = theirs.answer(each)
            expected |= {k: pytest.approx(expected[k]) for k in expected.keys() & {"confidence"}}
            assert ours.answer(each) == expected


@pytest.mark.parametrize("replaces_tensors", [False, True])
def test_it_follows_a_models_weights(replaces_tensors):
    model, other = copy.deepcopy(tiny.model()), tiny.model(seed=1)
    judge = sk.Judge(model, tokenizer=tiny.tokenizer())
    before = judge.ask(STATE, QUESTIONS)
    model.load_state_dict(other.state_dict(), assign=replaces_tensors)
    expected = sk.Judge(other, tokenizer=tiny.tokenizer()).ask(STATE, QUESTIONS)
    assert judge.ask(STATE, QUESTIONS) == expected != before


def test_a_named_model_is_asked_about_no_state_once(tiny_folder, monkeypatch):
    judge, sizes, start = sk.Judge(tiny_folder), [], routes.start_run
    monkeypatch.setattr(routes, "start_run", lambda *a: sizes.append(len(a[1])) or start(*a))
    judge.ask_batch([STATE, "joy"], QUESTIONS)
    judge.ask(STATE, QUESTIONS)
    assert sizes == [4, 5, 3, 12, 6]  # about two choices' options, no state, two states, and one
