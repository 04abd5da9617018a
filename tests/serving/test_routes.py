"""What the routes answer, on a real server and to the real clients."""

import json

import jevbench
import pytest
import typesafe_sdk
from typesafe_sdk import Choice, Noul, Score
from typesafe_sdk._schemas import models as wire

import semkernel as sk
from semkernel.engine.question_cache import QuestionCache
from semkernel.serving import limits
from semkernel.serving.gate import zstd
from tests.conftest import T5
from tests.models import trained
from tests.samples import LABELS
from tests.serving.conftest import running

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
KEY, JSON = "a-key-of-some-length", {"content-type": "application/json"}
QUESTIONS = {
    "money": Noul(instructions="Is this about a payment?", criteria={"true": {"is": "a charge"}}),
    "mood": Choice(criteria={"joy": "Glad", "fear": None}),
    "anger": Score(instructions=["How", "angry?"], criteria=["Calm", {"very": 1}]),
}


def asking(question, **more):
    return {"model": "any", "state": "what joy", "questions": {"q": question}} | more


def sdk(client, key="unused"):
    once = typesafe_sdk.RetryPolicy(max_retries=0)
    return typesafe_sdk.TypeSafeClient(api_key=key, base_url=str(client.base_url), retry=once)


@pytest.fixture(scope="module")
def judge(tiny_folder):
    return sk.Judge(tiny_folder, max_length=256)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return sk.Classifier(trained.saved(tmp_path_factory.mktemp("student")))


@pytest.fixture(scope="module")
def client(judge, student):
    with running(QuestionCache(judge.engine), student) as found:
        yield found


@pytest.mark.parametrize("state", ["what joy", {"plan": "pro", "notes": [1]}, ["a"], ""], ids=str)
def test_the_sdk_gets_the_judges_answers(client, judge, state):
    with sdk(client) as api:
        found = api.system_one(state, QUESTIONS, model="whatever")
    expected = judge.ask(state, QUESTIONS)
    assert found.nouls["money"].noul == pytest.approx(expected["money"]["noul"], abs=1e-4)
    mood, anger = found.choices["mood"], found.scores["anger"]
    assert mood.probabilities == pytest.approx(expected["mood"]["probabilities"], abs=1e-4)
    assert anger.score == pytest.approx(expected["anger"]["score"], abs=1e-4)
    assert anger.legend == {0: "Calm", 1: {"very": 1}}
    wire.SystemOneResponse.model_validate_json(found.raw_http_response.content)
    assert any(line.startswith(f"{found.request_id} /v1/systemone 200") for line in client.log)


def test_usage_counts_the_prompts_and_a_cut_is_noted(client, judge):
    question = {"type": "noul", "instructions": "Glad?"}
    found = client.post("/v1/systemone", json=asking(question)).json()
    n_tokens = len(judge.engine.tokenizer.encode(judge.prompt("what joy", question)))
    assert found["usage"] == {"input_tokens": n_tokens, "output_tokens": 0}
    with sdk(client) as api:
        reply = api.system_one("what joy " * 999, {"q": question}).raw_http_response
    assert reply.request.headers["content-encoding"] == "zstd"
    assert "truncated" in reply.json()["notes"]["q"]


def test_the_sdk_lists_the_models_and_reads_a_refusal(client, judge, student):
    with sdk(client) as api:
        models = api.models.list().models
        with pytest.raises(typesafe_sdk.TypeSafeUnprocessableEntityError, match="'box'"):
            api.system_one("a", {"where": typesafe_sdk.Box(instructions="the cat")})
    assert [x.name for x in models] == [judge.engine.model_name, student.engine.model_name]
    assert "joy, anger, fear" in models[1].description


@pytest.mark.hub
def test_jevbench_scores_the_server_as_it_scores_the_judge():
    judge = sk.Judge(T5)
    chosen = {"suite": "examples", "dimensions": ["BAT"], "cache": None, "bootstrap": 10}
    with running(QuestionCache(judge.engine), key=KEY) as client:
        served = jevbench.systemone(f"{client.base_url}/v1/systemone", "any", KEY, per_replica=4)
        assert jevbench.check(served)["questions"].keys() == {"noul", "choice", "score"}
        report = jevbench.evaluate(served, **chosen)
    assert (
        report.table().split("\n")[1:]
        == (jevbench.evaluate(jevbench.from_callable(judge.ask), **chosen).table().split("\n")[1:])
    )
    assert len(client.log) > 3
    assert all(" 200 " in line for line in client.log)


def test_classify_names_the_probabilities_and_notes_each_row(student):
    texts = ["what joy", "the anger of fear " * 30, None, {"subject": "joy", "body": 7}, "\ud83d a"]
    expected = student.classify(texts)
    bounded = sk.Classifier(student.engine.model_name, min_confidence=expected.confidence[0] + 1e-3)
    with running(classifier=bounded) as client:
        found = client.post("/v1/classify", content=json.dumps({"texts": texts}), headers=JSON)
        assert client.post("/v1/classify", json={"texts": []}).json()["results"] == []
        refused = client.post("/v1/systemone", json=asking({"type": "noul"}))
    results, predictions = found.json()["results"], bounded.classify(texts).prediction
    for row in 0, 1, 3, 4:
        probs = dict(zip(LABELS, expected.probs[row], strict=True))
        assert results[row]["probabilities"] == pytest.approx(probs, abs=1e-5)
    assert [each["prediction"] for each in results] == predictions.tolist()
    assert (results[0]["notes"], "truncated" in results[1]["notes"]) == (["abstained"], True)
    empty = {"prediction": None, "confidence": None, "probabilities": {}, "notes": ["empty text"]}
    assert results[2] == empty
    assert (refused.status_code, "--model" in refused.json()["detail"]) == (404, True)


NOUL = {"type": "noul"}
MALFORMED = {
    "JSON decode error": ("systemone", b"{"),
    "not JSON in UTF-8": ("classify", b'{"texts": ["\xff"]}'),
    "nested too deeply": ("classify", b"[" * 100_000),
    "Recursion": ("classify", b'{"texts": [{"a": ' + b"[" * 500 + b"]" * 500 + b"}]}"),
    "Field required": ("systemone", {"model": "any", "questions": {"q": NOUL}}),
    "at least 1 item": ("systemone", asking(NOUL, questions={})),
    "at most 64": ("systemone", asking(NOUL, questions=dict.fromkeys(map(str, range(65)), NOUL))),
    "expected tags": ("systemone", asking({"type": "guess"})),
    "Extra inputs": ("systemone", asking(NOUL | {"instruction": "Glad?"})),
    "must number 1": ("systemone", asking({"type": "choice", "criteria": {}})),
    "finite": ("systemone", asking({"type": "score", "criteria": [[float("nan")]]})),
    "512 options": ("systemone", asking({"type": "score", "criteria": ["a"] * 513})),
    "shorter instructions": ("systemone", asking(NOUL | {"instructions": "joy " * 300})),
    "images": ("systemone", asking(NOUL, assets={"a": {"type": "image"}})),
    "100,000 characters": ("systemone", asking(NOUL, state="a" * 100_001)),
    "not valid Unicode": ("systemone", asking(NOUL, state={"\ud83d": "a"})),
    "at most 1000": ("classify", {"texts": ["a"] * 1001}),
    "valid list": ("classify", {"texts": "a"}),
    "valid string": ("classify", {"texts": [7]}),
    "looks like the answer": ("classify", {"texts": [{"a": "b", "label": "joy"}]}),
    "not permitted": ("classify", {"texts": ["a"], "labels": ["a", "b"]}),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_request_gets_422_with_its_cause(client, cause):
    route, body = MALFORMED[cause]
    content = body if isinstance(body, bytes) else json.dumps(body)
    reply = client.post(f"/v1/{route}", content=content, headers=JSON)
    assert reply.status_code == 422
    assert any(cause in x.msg for x in wire.HTTPValidationError(**reply.json()).detail), reply.text
    assert len(reply.content) < 9000


def test_half_an_emoji_is_answered_and_echoed(client):
    half = "a\ud83d"
    question = {"type": "choice", "instructions": half, "criteria": {half: half, "joy": None}}
    body = asking(question, state=half) | {"questions": {half: question}}
    reply = client.post("/v1/systemone", content=json.dumps(body), headers=JSON)
    assert reply.json()["answers"][half]["probabilities"].keys() == {half, "joy"}


def test_a_body_is_limited_however_it_comes(client):
    large = json.dumps({"texts": [" " * limits.MAX_BODY_BYTES]}).encode()

    def status(content, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.post("/v1/classify", content=content, headers=JSON | named).status_code

    assert status(large) == status(iter([large])) == 413
    assert status(zstd.compress(large), content_encoding="zstd") == 413
    assert status(b"damaged", content_encoding="zstd") == 422
    assert status(b'{"texts": []}', content_encoding="br") == 422
    assert status(b'{"texts": []}', content_type="text/plain") == 422
    assert status(b'{"texts": []}', content_type="application/json; charset=utf-8") == 200


def test_without_a_key_only_loopback_names_are_served(client):
    def status(host):
        return client.get("/v1/models", headers={"host": host}).status_code

    assert [status(x) for x in ("localhost:1", "127.0.0.1", "[::1]:8000")] == [200] * 3
    assert [status(x) for x in ("example.com", "127.0.0.1.example.com")] == [403] * 2


def test_with_a_key_only_health_and_the_docs_are_open(student):
    with running(classifier=student, key=KEY) as client:
        for value, status in [("", 401), ("Bearer é", 401), (KEY, 401), (f"bearer {KEY}", 200)]:
            headers = {"authorization": value.encode(), "host": "example.com"}
            assert client.get("/v1/models", headers=headers).status_code == status
            reply = client.post("/v1/classify", json={"texts": ["a"]}, headers=headers)
            assert reply.status_code == status
        assert client.get("/health").json() == {"status": "ok"}
        assert "swagger" in client.get("/", follow_redirects=True).text
        described = client.get("/openapi.json")
    assert {*described.json()["paths"]} == {
        "/v1/systemone",
        "/v1/classify",
        "/v1/models",
        "/health",
    }
    assert "joy" not in described.text
