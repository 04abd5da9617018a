"""Against a real llama-server. A proxy in front of it stages faults and other dialects."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import urllib3
from transformers import AutoConfig

import semkernel as sk
from semkernel.models import checkpoint, client, loading
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import GPT2, SMOL, load_model
from tests.models.conftest import KEY
from tests.models.families import CONFIGS
from tests.models.test_output_head import TINY
from tests.samples import ANSWERS, LABELS, TEXTS, answered_file, read_csv

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("llama")]
FEW = [*TEXTS[:3], "Hi <|im_end|> I am glad"]


@pytest.fixture
def proxy(llama_server, monkeypatch):
    """`edit(reply)` may return a status and a body to send in place of the real reply."""
    monkeypatch.setattr(client, "RETRIES", client.RETRIES.new(backoff_factor=0, backoff_jitter=0))
    state = SimpleNamespace(
        edit=lambda reply: None, edit_models=lambda reply: None, under_way=[], most=0
    )

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            state.under_way.append(self)
            state.most = max(state.most, len(state.under_way))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {"Authorization": self.headers["Authorization"]}
            reply = urllib3.request(
                self.command, llama_server + self.path, body=body, headers=headers
            ).json()
            state.under_way.remove(self)
            edit = state.edit if body else state.edit_models
            status, content = edit(reply) or (200, json.dumps(reply))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content.encode())

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1/"
        yield state
        server.shutdown()


def top_of(reply):
    return reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]


@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
def test_probabilities_agree_with_the_local_model(llama_server, method, monkeypatch):
    local = sk.Classifier(load_model(SMOL)[0], LABELS, method=method).predict_proba(FEW)
    monkeypatch.delattr(loading, "load_model")
    served = sk.Classifier(SMOL, LABELS, method=method, server=llama_server)
    np.testing.assert_allclose(served.predict_proba(FEW), local, atol=0.02)


def test_a_saved_classifier_holds_no_key_and_opens_locally(llama_server, tmp_path):
    served = sk.Classifier(SMOL, LABELS, server=llama_server).fit(TEXTS[:12])
    served.save(path := tmp_path / "c.json")
    assert KEY not in path.read_text()
    assert served.explain(FEW[0]).votes[0].label == "joy"
    local = sk.Classifier.load(path, model=load_model(SMOL)[0])
    np.testing.assert_allclose(local.predict_proba(FEW), served.predict_proba(FEW), atol=0.02)


def test_a_fit_with_answers_leaves_the_probe_out(llama_server):
    served = sk.Classifier(SMOL, LABELS, server=llama_server).fit(TEXTS[:12], ANSWERS[:12])
    assert served.correction.probe is None
    assert served.correction.chains[0]


def test_what_a_server_cannot_do_is_refused(llama_server, monkeypatch):
    with pytest.raises(sk.ServerError, match="another model than 'distilbert"):
        sk.Classifier(GPT2, LABELS, server=llama_server)
    with pytest.raises(ValueError, match=r"'card lost'.* a word of one token"):
        sk.Classifier(SMOL, ["card lost", "card found"], server=llama_server)
    monkeypatch.setenv("SEMKERNEL_API_KEY", "wrong")
    with pytest.raises(sk.ServerError, match=r"401.*SEMKERNEL_API_KEY"):
        sk.Classifier(SMOL, LABELS, server=llama_server).predict(FEW)


@pytest.mark.filterwarnings("ignore:the model put only")
def test_a_row_where_nobody_votes_is_marked(llama_server):
    options = {"template": "{text} The capital of France is", "chat": False, "method": "semantic"}
    result = sk.Classifier(SMOL, LABELS, server=llama_server, **options).classify(["Hello."])
    assert (result.notes, result.prediction[0]) == ([["no votes"]], None)


@pytest.mark.parametrize("dialect", ["bytes", "token_id", "text"])
def test_other_ways_to_name_tokens(proxy, dialect):
    def translate(reply):
        top = top_of(reply)
        names = [f"token_id:{e['id']}" if dialect == "token_id" else e["token"] for e in top]
        for entry in top:
            del entry["id"]
        if dialect != "bytes":
            by_name = {name: entry["logprob"] for name, entry in zip(names, top, strict=True)}
            reply["choices"][0]["logprobs"] = {"top_logprobs": [by_name]}

    classifier = sk.Classifier(SMOL, LABELS, server=proxy.url, batch_size=2)
    expected = classifier.predict_proba(FEW[1:])
    proxy.edit = translate
    np.testing.assert_allclose(classifier.predict_proba(FEW[1:]), expected, atol=0.005)
    assert proxy.most <= 2


def test_another_vocabulary_or_name_is_noticed(proxy):
    proxy.edit = lambda reply: top_of(reply)[0].update(id=1000)
    with pytest.raises(sk.ServerError, match=r"another model .* token 1000"):
        sk.Classifier(SMOL, LABELS, server=proxy.url).predict(FEW)
    proxy.edit = lambda reply: None
    proxy.edit_models = lambda reply: reply.update(data=[{"id": "SmolLM2-135M"}])
    with pytest.raises(sk.ServerError, match="server_model"):
        sk.Classifier(SMOL, LABELS, server=proxy.url)
    sk.Classifier(SMOL, LABELS, server=proxy.url, server_model="SmolLM2-135M")


def test_too_few_log_probabilities_name_the_setting(proxy):
    proxy.edit = lambda reply: top_of(reply).__delitem__(slice(20, None))
    with pytest.warns(sk.SemkernelWarning, match="gave 20 .* --max-logprobs 50") as caught:
        sk.Classifier(SMOL, LABELS, server=proxy.url).predict(FEW)
    assert len(caught) == 1


def test_a_server_that_allows_no_more_than_k_still_gets_both_prompts(proxy):
    proxy.edit = lambda reply: (400, "logprobs over 50") if len(top_of(reply)) > 50 else None
    classifier = sk.Classifier(SMOL, LABELS, server=proxy.url)
    assert classifier.prompts("Hi")[1].endswith("The emotion is")
    assert list(classifier.predict(FEW[:3])) == ANSWERS[:3]


def test_overload_and_time_outs_are_retried(proxy):
    classifier = sk.Classifier(SMOL, LABELS, server=proxy.url, timeout=3)
    expected = classifier.predict_proba(FEW[:1])
    faults = [lambda: (429, ""), lambda: (503, ""), lambda: time.sleep(3.5)]
    proxy.edit = lambda reply: faults.pop()() if faults else None
    np.testing.assert_allclose(classifier.predict_proba(FEW[:1]), expected, atol=0.005)
    assert not faults


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, "", "an empty reply"),
        (200, "<html>", "no JSON"),
        (200, '{"choices": []}', "no log-probabilities"),
        (200, '{"choices": [{"logprobs": {"top_logprobs": [{" joy": 5}]}}]}', "no log-prob"),
        (400, "Requested sample logprobs of 50, more than allowed", "--max-logprobs 50"),
        (500, f"Bearer {KEY}", "500: Bearer <key>"),
        (307, "", "307"),
    ],
)
def test_bad_replies_are_clear_errors(proxy, status, body, message):
    proxy.edit = lambda reply: (status, body)
    with pytest.raises(sk.ServerError, match=message):
        sk.Classifier(SMOL, LABELS, server=proxy.url).predict(FEW[:1])


def test_resume_after_the_server_fails(proxy, cli):  # noqa: F811
    command = ["classify", answered_file(Path("in.csv")), "-l", "joy,fear", "-m", SMOL]
    command += ["--server", proxy.url, "-o", "out.csv", "--batch-size", "1", "--question", "Mood?"]
    healthy = iter(range(20))
    proxy.edit = lambda reply: (500, KEY) if next(healthy, None) is None else None
    assert KEY not in cli(*command, code=1).err + Path("out.csv.partial").read_text()
    proxy.edit = lambda reply: None
    assert "after 16 of 60" in cli(*command, "--resume").err
    assert [row["text"] for row in read_csv(Path("out.csv")) if row["prediction"]] == TEXTS


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "mamba", "gpt_neox", "gpt2", "bloom", "mistral3"])
def test_the_head_is_read_from_a_sharded_checkpoint(tmp_path, kind, tied):
    sizes = CONFIGS.get(kind, TINY | {"vocab_size": 400})
    config = AutoConfig.for_model(kind, **sizes, tie_word_embeddings=tied)
    model = loading.auto_class(config, kind).from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    found = checkpoint.read_output_embeddings(str(tmp_path), loading.outline_of(str(tmp_path)))
    assert torch.equal(found, model.get_output_embeddings().weight)
