import signal
import socket
import warnings
from pathlib import Path

import httpx2
import pytest

import semkernel as sk
from benchmarks.serving.process import served
from semkernel.cli import serve
from semkernel.cli.options import ClassifierOptions
from semkernel.engine.system_one import TypedQuestion
from tests.cli.conftest import cli  # noqa: F401
from tests.models import trained
from tests.samples import LABELS, TEXTS


@pytest.mark.slow
def test_it_says_where_it_listens_and_finishes_open_requests_on_sigterm(tmp_path):
    body = httpx2.Request("POST", "/", json={"texts": TEXTS * 10}).content
    with served("--model", trained.saved(tmp_path / "model")) as (url, process):
        assert url.startswith("http://127.0.0.1:")
        with socket.create_connection(("127.0.0.1", httpx2.URL(url).port)) as connection:
            head = "POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode())
            assert connection.recv(99).startswith(b"HTTP/1.1 100")  # so the request is open
            process.send_signal(signal.SIGTERM)
            connection.sendall(body)
            reply = connection.makefile("rb").read()
        assert process.wait(60) == 0
    assert reply.startswith(b"HTTP/1.1 200")
    assert reply.count(b'"prediction"') == 600


def test_mistakes_are_found_before_a_model_loads(cli, monkeypatch):  # noqa: F811
    def said(*options):
        found = cli("serve", "--port", "0", *options, code=1).err
        assert "Loading" not in found
        return found

    assert "question does not go with them" in said("--question", "Which?")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in said("--port", taken.getsockname()[1])
    monkeypatch.setattr(socket, "create_server", None)  # even a broken guard must open nothing
    for host in "0.0.0.0", "::":
        assert "set SEMKERNEL_SERVE_KEY" in said("--host", host)
    monkeypatch.setenv("SEMKERNEL_SERVE_KEY", "short")
    assert "16 characters" in said()


@pytest.mark.filterwarnings("always")
def test_no_warning_brings_a_text_into_the_log(cli, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: warnings.warn("my secret", stacklevel=1))
    monkeypatch.setattr("semkernel.serving.listening.stop_on_sigterm", id)
    said = cli("serve", "--port", "0", "--model", trained.saved(tmp_path / "model")).err
    assert ("Listening on" in said, "secret" in said) == (True, False)


def test_a_system_message_reaches_the_questions_beside_labels(tiny_folder):
    questions, _ = serve.load(ClassifierOptions(model=tiny_folder, labels="joy,fear", system="joy"))
    pair = "what", TypedQuestion.of({"type": "noul"})
    expected = sk.Judge(tiny_folder, system="joy").classify(["what"], {"q": {"type": "noul"}})["q"]
    assert questions.outcomes([pair])[0].probs == pytest.approx(expected.probs[0], abs=1e-6)


def test_which_model_answers_which_route(tiny_folder, tmp_path):
    def models(**options):
        questions, classifier = serve.load(ClassifierOptions(**options))
        if questions and classifier and questions.engine is classifier.engine:
            return "shared"
        return [each and each.engine.model_name for each in (questions, classifier)]

    student, prompted, bounded = trained.saved(tmp_path / "a"), tmp_path / "p", tmp_path / "b.json"
    sk.Classifier(tiny_folder, LABELS).save(prompted)
    sk.Classifier(student).save(bounded)
    assert models(model=tiny_folder) == [tiny_folder, None]
    assert models(model=student) == models(classifier=bounded) == [None, student]
    assert models(model=tiny_folder, labels="joy,fear") == "shared"
    assert models(classifier=prompted) == models(classifier=prompted, model=tiny_folder) == "shared"
    assert models(classifier=bounded, model=tiny_folder) == [tiny_folder, student]
    moved = str(Path(student).rename(tmp_path / "moved"))
    assert models(classifier=bounded, model=moved) == [None, moved]
