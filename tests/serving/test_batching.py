"""Callers at the same time. The model is held in its first batch, so that nothing is timed."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import semkernel as sk
from benchmarks.serving import soak
from semkernel.engine.question_cache import QuestionCache
from semkernel.serving.batching import Batcher
from tests.models import trained
from tests.samples import LABELS, TEXTS
from tests.serving.conftest import running, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


class Held:
    """Records an engine's batches and the calls that reach a batcher, and holds the batches."""

    def __init__(self, engine, monkeypatch):
        self.batches, self.finished, self.n_calls, self.go = [], [], 0, threading.Event()
        ask, results = engine.ask, Batcher.results

        def held_ask(texts, *rest, **options):
            if rest[1:]:  # a caller's texts, and not the preparing of a question
                self.batches.append(list(texts))
                assert self.go.wait(60)
            if "broken" in texts:
                raise RuntimeError("broken")
            found = ask(texts, *rest, **options)
            self.finished += texts
            return found

        async def counted(batcher, items):
            self.n_calls += 1
            return await results(batcher, items)

        monkeypatch.setattr(engine, "ask", held_ask)
        monkeypatch.setattr(Batcher, "results", counted)

    def together(self, client, path, bodies):
        """Sends the first body, and the others in order while that one's batch is held."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            replies = []
            for body in bodies:
                replies.append(pool.submit(client.post, path, json=body))
                wait_until(lambda: self.batches and self.n_calls == len(replies))
            self.go.set()
        return [each.result() for each in replies]


@pytest.fixture
def student():
    return sk.Classifier(trained.model(), tokenizer=trained.tokenizer(), batch_size=8)


@pytest.fixture
def held(student, monkeypatch):
    return Held(student.engine, monkeypatch)


def half_sent(client, texts, missing=0):
    body = json.dumps({"texts": texts})
    head = "POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    connection.sendall(f"{head}Content-Length: {len(body) + missing}\r\n\r\n{body}".encode())
    return connection


def test_callers_share_batches_in_turn_and_get_what_they_get_alone(student, held):
    asked = [TEXTS[:1], TEXTS[1:21], TEXTS[21:22], TEXTS[22:24]]
    with running(classifier=student) as client:
        replies = held.together(client, "/v1/classify", [{"texts": each} for each in asked])
    assert list(map(len, held.batches)) == [1, 8, 8, 7]
    assert set(TEXTS[21:24]) < set(held.batches[1])  # the long request has blocked neither
    for texts, reply in zip(asked, replies, strict=True):
        found = [[row["probabilities"][x] for x in LABELS] for row in reply.json()["results"]]
        alone = [student.predict_proba([text])[0] for text in texts]
        assert found == [pytest.approx(each, abs=1e-5) for each in alone]


def test_different_questions_share_a_batch_and_a_bad_one_fails_alone(tiny_folder, monkeypatch):
    judge = sk.Judge(tiny_folder, max_length=128)
    questions = [{"type": "choice", "criteria": {"joy": None, f"fear {n}": None}} for n in range(5)]
    questions[4]["instructions"] = "joy " * 200
    bodies = [
        {"model": "m", "state": text, "questions": {"q": question}}
        for text, question in zip(TEXTS, questions, strict=False)
    ]
    expected = [judge.ask(each["state"], each["questions"])["q"] for each in bodies[:4]]
    held = Held(judge.engine, monkeypatch)
    with running(QuestionCache(judge.engine)) as client:
        *replies, refused = held.together(client, "/v1/systemone", bodies)
        alone = [client.post("/v1/systemone", json=body).json()["usage"] for body in bodies[:4]]
    assert held.batches[1] == TEXTS[1:3]
    assert refused.status_code == 422
    for reply, answer, usage in zip(replies, expected, alone, strict=True):
        found = reply.json()["answers"]["q"]["probabilities"]
        assert found == pytest.approx(answer["probabilities"], abs=1e-4)
        assert reply.json()["usage"] == usage


def test_a_crash_hits_one_caller_and_no_text_is_logged(student, held):
    bodies = [{"texts": [text]} for text in ("secret", "broken", "secret too")]
    with running(classifier=student) as client:
        replies = held.together(client, "/v1/classify?secret", bodies)
        client.get("/secret")
        client.post("/v1/classify", json={"secret": "secret"})
    assert [each.status_code for each in replies] == [200, 500, 200]
    assert "internal error: RuntimeError" in client.log
    # A traceback shows the line that raised, which here has the word in it.
    lines = [line for line in client.log if not line.startswith(" ")]
    assert len(lines) == 6
    assert not [line for line in lines if "secret" in line or "broken" in line]
    assert "broken" not in replies[1].text


def test_a_full_queue_gives_429_and_those_who_leave_lose_their_place_and_work(student, held):
    with running(classifier=student, queue=3) as client:
        with half_sent(client, TEXTS[:20]), half_sent(client, ["late"]):
            wait_until(lambda: held.n_calls == 2 and held.batches)
            with half_sent(client, ["unfinished"], missing=5):
                wait_until(lambda: client.post("/v1/classify", json={}).status_code == 429)
                assert client.post("/v1/classify", json={}).headers["retry-after"] == "1"
                assert client.get("/health").status_code == 200
        wait_until(lambda: sum("abandoned" in line for line in client.log) == 3)
        held.go.set()
        assert client.post("/v1/classify", json={"texts": ["next"]}).status_code == 200
    assert (len(held.batches), held.finished) == (2, ["next"])


def test_a_body_that_never_ends_gives_its_place_back(student, monkeypatch):
    monkeypatch.setattr("semkernel.serving.gate.MAX_BODY_SECONDS", 0.01)
    with running(classifier=student) as client, half_sent(client, ["a"], missing=5) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_crowd_with_malformed_and_abandoned_requests_gets_its_own_answers(student, tiny_folder):
    judge = sk.Judge(tiny_folder)
    with running(QuestionCache(judge.engine), student) as client:
        counts = soak.run(str(client.base_url), soak.cases(student, judge, 12), 200, callers=16)
    assert counts.keys() == {"right", "refused", "abandoned"}
    assert counts.total() == 200
