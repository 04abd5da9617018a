"""What a row costs, counted in tokens, passes and transfers."""

import contextlib
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import semkernel as sk
from semkernel.models import routes
from tests.classifier.test_default_method import INTENTS, MANY, classifier
from tests.classifier.test_judge import QUESTIONS, choice, random_judge
from tests.conftest import T5
from tests.generation import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
MARK, FILLER = "#", "I lost my card and found it. "
SHORT, LONG, UNMASKED = (MARK + FILLER * n for n in (1, 20, 130))


@contextlib.contextmanager
def tokens_read():
    """Lists the ids of each pass."""
    seen, embedding = [], tiny.model().get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        yield seen


def times_read(clf, texts):
    [mark] = tiny.tokenizer().encode(MARK)
    with tokens_read() as seen:
        clf.predict_proba(texts)
    return sum(int((ids == mark).sum()) for ids in seen)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("labels", "text"),
    [(tiny.WORDS, LONG), (tiny.WORDS, UNMASKED), (MANY, SHORT), (MANY, LONG), (MANY, UNMASKED)],
    ids=lambda given: str(len(given)),
)
def test_a_text_is_read_once_for_both_prompts(labels, text, batch_size):
    texts = [f"{n} {text}" for n in range(3)]
    assert times_read(classifier(labels, batch_size=batch_size), texts) == len(texts)


def test_a_text_is_read_once_for_all_its_labels():
    assert times_read(classifier(MANY, multi_label=True), [LONG, "So. " + LONG]) == 2


@pytest.mark.parametrize("options", [{"examples": {"what joy": "joy"}}, {"kind": "t5"}], ids=str)
def test_the_list_stays_first_where_nothing_could_be_shared(options):
    prompt = classifier(tiny.WORDS, **options).prompt(LONG)
    assert prompt.index("joy, anger, fear") < prompt.index(MARK)


@pytest.mark.parametrize(("fitted_on", "is_list_last"), [(SHORT, False), (LONG, True)], ids="ab")
def test_a_fit_keeps_to_the_wording_that_it_saw(fitted_on, is_list_last, tmp_path):
    def lists_last(clf):
        return [p.index("joy, anger") > p.index(MARK) for p in map(clf.prompt, [SHORT, LONG])]

    clf = classifier(tiny.WORDS)
    assert lists_last(clf) == [False, True]
    clf.fit([f"{n} {fitted_on}" for n in range(11)] + [SHORT, LONG]).save(tmp_path / "c.json")
    loaded = sk.Classifier.load(tmp_path / "c.json", model=tiny.model(), tokenizer=tiny.tokenizer())
    assert lists_last(clf) == lists_last(loaded) == [is_list_last] * 2
    again = SHORT if is_list_last else LONG
    assert lists_last(loaded.fit([f"{n} {again}" for n in range(11)])) == [not is_list_last] * 2


def test_a_shortlist_takes_one_further_pass_whatever_its_spellings():
    clf = classifier([f"the anger of {label}" for label in MANY])
    clf.predict_proba(["So."])
    with tokens_read() as seen:
        clf.predict_proba(tiny.TEXTS)
    assert len(seen) == 3


@pytest.mark.parametrize("labels", [tiny.WORDS, MANY], ids=["listed", "shortlisted"])
def test_copies_are_computed_once_and_counted_each(labels, monkeypatch):
    monkeypatch.setattr("semkernel.engine.core._PROMPTS_AT_ONCE", 4)
    clf, texts, done = classifier(labels), [LONG, "", "what joy", "So.", "a", LONG, "", "So."], []
    assert times_read(clf, texts) == 1
    result = clf.classify(texts, progress=done.append)
    alone = np.concatenate([clf.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(result.probs, alone, atol=1e-4)
    assert sum(done) == pytest.approx(len(texts))


def test_records_that_print_alike_are_no_copies():
    clf = classifier(tiny.WORDS, template="{a} So. {b}")
    rows = [{"a": "joy\nb: fear", "b": "card"}, {"a": "joy", "b": "fear\nb: card"}]
    assert len(set(clf.question.layout.texts(rows))) == 1
    alone = np.concatenate([clf.predict_proba([row]) for row in rows])
    np.testing.assert_allclose(clf.predict_proba(rows), alone, atol=1e-4)
    assert abs(alone[0] - alone[1]).max() > 0.01


def test_running_out_of_memory_for_the_shortlist_loses_no_row():
    clf, texts = classifier(MANY), [f"{n} {SHORT}" for n in range(20)]
    expected = clf.predict_proba(texts)

    def refuse(_, inputs):
        if inputs[0].shape[:2].numel() > 400:
            raise torch.OutOfMemoryError

    with tiny.model().get_input_embeddings().register_forward_pre_hook(refuse):
        np.testing.assert_allclose(clf.predict_proba(texts), expected, atol=1e-4)


def test_a_batchs_cache_is_let_go_before_the_next_is_read(monkeypatch):
    clf, caches, alive = classifier(MANY, batch_size=4), [], []
    start = routes.start_run

    def noting(*arguments):
        alive.append(sum(each() is not None for each in caches))
        caches.append(weakref.ref((run := start(*arguments)).held))
        return run

    monkeypatch.setattr(routes, "start_run", noting)
    clf.predict_proba([f"{n} {SHORT}" for n in range(12)])
    assert alive == [0, 1] * 3  # the open prompts', for the shortlists


class Transfers(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.Tensor.cpu
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("questions", [QUESTIONS, {"many": choice(MANY)}], ids=["few", "many"])
def test_transfers_go_by_the_batch_and_not_by_the_row(questions):
    judge, counts = random_judge(batch_size=512), []
    for n_rows in 2, 64:
        with Transfers() as transfers:
            judge.classify([f"what joy {n}" for n in range(n_rows)], questions)
        counts.append(transfers.count)
    assert counts[1] <= counts[0] + 4


@pytest.mark.parametrize(
    ("labels", "options", "listed"),
    [
        (["ORDER_STATUS", "IT_HELP", "REFUND", "FAQ"], {}, "order status, IT help, refund, FAQ"),
        (["C_SHARP", "ASP.NET", "PowerShell"], {}, "C sharp, ASP.NET, PowerShell"),
        (["IT", "HR", "SALES"], {}, None),
        (["ORDER_STATUS", "order status"], {}, None),
        (["ORDER_STATUS", "REFUND"], {"question": "Say ORDER_STATUS if in doubt."}, None),
        (["ORDER_STATUS", "REFUND"], {"descriptions": {"REFUND": "no ORDER_STATUS"}}, None),
        (["ORDER_STATUS", "REFUND"], {"method": "constrained"}, None),
        (["ORDER_STATUS", "REFUND"], {"answer_start": "Label:"}, None),
    ],
)
def test_labels_written_as_code_are_listed_as_prose_where_that_is_safe(labels, options, listed):
    assert f"labels: {listed or ', '.join(labels)}" in classifier(labels, **options).prompt("a")


def test_a_context_too_short_for_the_list_after_the_text_keeps_it_first():
    usual = len(tiny.tokenizer().encode(classifier(tiny.WORDS).prompt("a")))
    clf = classifier(tiny.WORDS, max_length=usual + 12)
    assert clf.prompt(LONG).index("joy, anger") < clf.prompt(LONG).index(MARK)


def test_the_longest_shortlist_is_found_by_its_tokens():
    labels = [*MANY, "😍😍", "😡😡"]
    assert "😡😡" in classifier(labels).question.shortlist.prompt.encode("").string


@pytest.mark.hub
def test_other_methods_are_compared_on_their_own_prompts():
    few, texts = list(INTENTS)[:3], list(INTENTS.values())[:3]
    auto, plain = (sk.Classifier(T5, few, method=method) for method in ("auto", "constrained"))
    found = auto.engine.compare(texts, auto.question, [auto.recipe, plain.recipe]).probs
    np.testing.assert_allclose(found, [x.predict_proba(texts) for x in (auto, plain)], atol=1e-4)
