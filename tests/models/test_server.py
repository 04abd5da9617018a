"""Against a real llama-server. A proxy in front of it stages faults and other dialects."""

import copy
import json
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import torch
from transformers import AutoConfig

import semkernel as sk
from semkernel.calibration.probe import Probe
from semkernel.models import loading
from semkernel.models.server import checkpoint, client, dialects, source
from semkernel.models.server.matching import Vocabulary
from semkernel.models.server.replies import Listed
from tests.cli.conftest import cli  # noqa: F401
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.models.conftest import KEY, serving
from tests.models.families import CONFIGS
from tests.models.test_output_head import TINY
from tests.samples import ANSWERS, LABELS, TEXTS, read_csv, write_csv

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("llama")]
FEW = [*TEXTS[:3], "Hi <|im_end|> I am glad"]
REPLIES = {}  # the real server's, to requests that the proxy's tests have in common


@pytest.fixture
def proxy(llama_server, monkeypatch):
    """`edit(reply)` may return a status and a body to send in place of the real reply.

    `translate(path, body, ask)` may give the reply, and `ask(body)` gets the real server's.
    """
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    state = SimpleNamespace(edit=lambda reply: None, edit_models=lambda reply: None)
    state.translate, state.under_way, state.most = lambda path, body, ask: ask(body), [], 0
    real = httpx2.Client(
        base_url=llama_server, timeout=60, headers={"Authorization": f"Bearer {KEY}"}
    )

    def ask(body):
        if (question := json.dumps(body)) not in REPLIES:
            REPLIES[question] = real.post("/v1/completions", json=body).text
        return json.loads(REPLIES[question])

    def answer(request):
        state.under_way.append(request)
        state.most = max(state.most, len(state.under_way))
        body = request.body
        reply = state.translate(request.path, body, ask) if body else real.get("/v1/models").json()
        state.under_way.remove(request)
        edit = state.edit if body else state.edit_models
        request.reply(*edit(reply) or (200, json.dumps(reply)))

    with real, serving(answer) as url:
        state.url = f"{url}/v1/"
        yield state


def pose_as(proxy, owner, **more):
    proxy.edit_models = lambda reply: reply["data"][0].update(owned_by=owner, **more)


def as_plain_server(most):
    """Gives its top tokens up to a limit, refuses more, and ignores our other options."""

    def translate(path, body, ask):
        if body["logprobs"] > most:
            return {"error": f"Requested sample logprobs of 50, more than max allowed: {most}"}
        return ask({k: v for k, v in body.items() if k not in ("logit_bias", "logprob_token_ids")})

    return translate


def refusing_errors(reply):
    return (400, json.dumps(reply)) if "error" in reply else None


def local(labels, texts, **options):
    return sk.Classifier(load_model(SMOL)[0], labels, **options).predict_proba(texts)


def step_of(reply):
    return reply["choices"][0]["logprobs"]["content"][0]


def top_of(reply):
    return step_of(reply)["top_logprobs"]


@pytest.mark.parametrize("method", ["auto", "semantic", "constrained"])
def test_probabilities_agree_with_the_local_model(llama_server, method, monkeypatch):
    expected = local(LABELS, FEW, method=method)
    monkeypatch.delattr(loading, "load_model")
    served = sk.Classifier(SMOL, LABELS, method=method, server=llama_server)
    np.testing.assert_allclose(served.predict_proba(FEW), expected, atol=0.02)


def test_a_saved_classifier_holds_no_key_and_opens_locally(llama_server, tmp_path):
    served = sk.Classifier(SMOL, LABELS, server=llama_server).fit(TEXTS[:12])
    served.save(path := tmp_path / "c.json")
    assert KEY not in path.read_text()
    assert served.explain(FEW[0]).votes[0].label == "joy"
    local = sk.Classifier.load(path, model=load_model(SMOL)[0])
    np.testing.assert_allclose(local.predict_proba(FEW), served.predict_proba(FEW), atol=0.02)


def test_a_fit_on_texts_opens_there_without_its_probe(llama_server, tmp_path):
    here = sk.Classifier(load_model(SMOL)[0], LABELS).fit(TEXTS[:12])
    expected, correction = here.predict_proba(FEW), here.definition.correction
    here.definition.correction = replace(correction, probe=Probe(1, np.zeros((9, 3)), np.zeros(3)))
    here.save(path := tmp_path / "c.json")
    served = sk.Classifier.load(path, server=llama_server)
    np.testing.assert_allclose(served.predict_proba(FEW), expected, atol=0.02)


def test_a_fit_with_answers_leaves_the_probe_out(llama_server):
    served = sk.Classifier(SMOL, LABELS, server=llama_server).fit(TEXTS[:12], ANSWERS[:12])
    assert served.question.correction.probe is None
    assert served.fit_report.n_texts == 12


QUESTIONS = {
    "glad": {"type": "noul", "instructions": "Is the writer glad?"},
    "mood": {"type": "choice", "instructions": "Which mood?", "criteria": ["joy", "deep fear"]},
}


def test_a_judge_agrees_with_the_local_model_and_pickles_without_the_key(llama_server):
    pickled = pickle.dumps(sk.Judge(SMOL, server=llama_server))
    assert KEY.encode() not in pickled
    judges = pickle.loads(pickled), sk.Judge(load_model(SMOL)[0])
    served, here = (each.ask(TEXTS[0], QUESTIONS) for each in judges)
    assert served["glad"]["noul"] == pytest.approx(here["glad"]["noul"], abs=0.02)
    assert served["mood"]["probabilities"] == pytest.approx(here["mood"]["probabilities"], abs=0.02)


@pytest.mark.filterwarnings("ignore:a row has no result")
def test_a_judge_notes_a_failed_row_or_raises(proxy):
    judge, asked = sk.Judge(SMOL, server=proxy.url), {"glad": QUESTIONS["glad"]}
    bad = judge.engine.tokenizer.encode(judge.prompt("Hi", asked["glad"]))
    proxy.translate = lambda path, body, ask: {} if body["prompt"] == bad else ask(body)
    assert judge.classify(["Hi"], asked)["glad"].notes == [["server error"]]
    with pytest.raises(sk.ServerError, match="'glad' has no answer for state 0: server error"):
        judge.ask("Hi", asked)


def test_what_a_server_cannot_do_is_refused(llama_server, monkeypatch):
    with pytest.raises(sk.ServerError, match="another model than 'distilbert"):
        sk.Classifier(GPT2, LABELS, server=llama_server)
    monkeypatch.setenv("SEMKERNEL_API_KEY", "wrong")
    with pytest.raises(sk.ServerError, match=r"401.*SEMKERNEL_API_KEY"):
        sk.Classifier(SMOL, LABELS, server=llama_server).predict(FEW)


def test_a_label_that_cannot_be_had_is_never_a_certain_0(proxy):
    proxy.translate, proxy.edit = as_plain_server(5), refusing_errors
    options = {"template": "{text} The capital of France is", "chat": False, "answer_start": ""}
    served = sk.Classifier(SMOL, ["Paris", "polygon"], server=proxy.url, **options)
    assert 0 < served.predict_proba(["Hello."])[0, 1] < 0.01
    served = sk.Classifier(SMOL, ["located", "polygon", "Lyon"], server=proxy.url, **options)
    with pytest.warns(sk.SemkernelWarning, match="a label is not among the server's top 5"):
        result = served.classify(["Hello."])
    assert (result.notes, result.prediction[0]) == ([["server error"]], None)


@pytest.mark.filterwarnings("always:a row has no result")
def test_a_run_without_any_result_fails(proxy, cli):  # noqa: F811
    proxy.translate, proxy.edit = as_plain_server(5), refusing_errors
    write_csv(Path("in.csv"), [["text"], ["Hello."], [""]])
    command = ["classify", "in.csv", "-l", "polygon,Lyon", "-m", SMOL, "--server", proxy.url]
    result = cli(*command, "--template", "{text} Hi", "-o", "out.csv", code=1)
    assert "answered none of the 1 rows" in result.err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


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

    pose_as(proxy, "other")
    classifier = sk.Classifier(SMOL, LABELS, server=proxy.url, batch_size=2, question="Mood?")
    expected = classifier.predict_proba(FEW[1:])
    proxy.edit = translate
    np.testing.assert_allclose(classifier.predict_proba(FEW[1:]), expected, atol=0.005)
    assert proxy.most <= 2


def test_another_vocabulary_or_name_is_noticed(proxy):
    proxy.edit = lambda reply: top_of(reply)[0].update(id=1000)
    with pytest.raises(sk.ServerError, match=r"another model .* token 1000"):
        sk.Classifier(SMOL, LABELS, server=proxy.url).predict(FEW)
    proxy.edit = lambda reply: None
    proxy.edit_models = lambda reply: reply["data"][0].update(id="SmolLM2-135M")
    with pytest.raises(sk.ServerError, match="server_model"):
        sk.Classifier(SMOL, LABELS, server=proxy.url)
    sk.Classifier(SMOL, LABELS, server=proxy.url, server_model="SmolLM2-135M")


@pytest.mark.parametrize("refuses", [True, False])
def test_a_server_that_gives_20_log_probabilities_still_gets_both_prompts(proxy, refuses):
    if refuses:
        proxy.translate, proxy.edit = as_plain_server(20), refusing_errors
    else:
        proxy.edit = lambda reply: top_of(reply).__delitem__(slice(20, None))
    classifier = sk.Classifier(SMOL, LABELS, server=proxy.url)
    assert classifier.engine.source.max_k == 20
    assert classifier.prompts("Hi")[1].endswith("The emotion is")
    assert list(classifier.predict(FEW[:3])) == ANSWERS[:3]


def test_behind_litellm_a_text_is_cut_and_ids_must_pass(proxy):
    pose_as(proxy, "openai", meta=None, max_input_tokens=100)
    served = sk.Classifier(SMOL, LABELS, server=proxy.url, question="Mood?")
    assert served.engine.max_length < 100
    proxy.edit = lambda reply: (500, "Unmapped prompt format. Your prompt is neither a list")
    with pytest.raises(sk.ServerError, match="openai/<name>"):
        sk.Classifier(SMOL, LABELS, server=proxy.url)


@pytest.mark.parametrize(
    "listed", [{"id": None}, {"id": 1.5}, {"meta": {"n_ctx": "many"}}], ids=str
)
def test_a_bad_list_of_models_is_one_line(proxy, listed):
    proxy.edit_models = lambda reply: reply["data"][0].update(listed)
    with pytest.raises(sk.ServerError, match=r"unexpected reply \(data.0.(id|meta.n_ctx): input"):
        sk.Classifier(SMOL, LABELS, server=proxy.url)


def test_labels_of_several_tokens(llama_server):
    labels, texts = ["card lost", "card found", "card", "late delivery"], ["I lost my card."]
    served = sk.Classifier(SMOL, labels, server=llama_server, question="Topic?")
    expected = local(labels, texts, question="Topic?")
    np.testing.assert_allclose(served.predict_proba(texts), expected, atol=0.005)


@pytest.mark.filterwarnings("ignore:the model put only")
def test_labels_that_begin_with_part_of_a_character(llama_server):
    labels, options = (
        ["😀", "😡"],
        {"template": "😀😡😀😡😀{text}", "chat": False, "answer_start": ""},
    )
    served = sk.Classifier(SMOL, labels, server=llama_server, **options)
    np.testing.assert_allclose(
        served.predict_proba(["😡"]), local(labels, ["😡"], **options), atol=0.01
    )


def as_vllm(path, body, ask):
    ids = body.pop("logprob_token_ids", None)
    found = (
        [step_of(ask(body | {"logit_bias": {i: 1000}})) for i in ids] if ids else top_of(ask(body))
    )
    named = {f"token_id:{each['id']}": each["logprob"] for each in found}
    return {"choices": [{"logprobs": {"top_logprobs": [named]}}]}


def as_sglang(path, body, ask):
    assert path == "/generate"
    plain = {"prompt": body["input_ids"], "max_tokens": 1, "logprobs": body["top_logprobs_num"]}
    by_id = [
        step_of(ask(plain | {"logit_bias": {i: 1000}})) for i in body["token_ids_logprob"] or ()
    ]
    found = {"output_top_logprobs": top_of(ask(plain)), "output_token_ids_logprobs": by_id}
    return {
        "meta_info": {
            name: [[(each["logprob"], each["id"], each["token"].strip()) for each in step]]
            for name, step in found.items()
        }
    }


@pytest.mark.parametrize("owner", ["llamacpp", "vllm-frontend-rs", "sglang"])
def test_a_label_outside_the_top_k_is_not_0(proxy, owner):
    labels, options = ["joy", "fear", "polygon"], {"k": 3, "prune": 0.05}
    options |= {"template": "Mood? {text}", "answer_start": "I am full of"}
    pose_as(proxy, owner)
    proxy.translate = {"vllm-frontend-rs": as_vllm, "sglang": as_sglang}.get(owner, proxy.translate)
    served = sk.Classifier(SMOL, labels, server=proxy.url, **options)
    here = sk.Classifier(load_model(SMOL)[0], labels, **options)
    found, expected = (
        each.engine.evidence(FEW[0], *each.engine.asked(FEW[0], each.question), 1e-3).logits[0]
        for each in (served, here)
    )
    own = here.question.scorer.spellings.own_tokens
    assert (expected > expected[own[2]].max()).sum() > dialects.DEEP_K
    # llama.cpp takes a request for each token, and so is asked for one spelling.
    tokens = [token for each in own for token in each[: 1 if owner == "llamacpp" else None]]
    np.testing.assert_allclose(found[tokens], expected[tokens], atol=0.05)


def test_tokens_without_their_spaces_are_refused_where_they_collide(proxy):
    def strip(reply):
        named = {each["token"].strip(): each["logprob"] for each in top_of(reply)}
        reply["choices"][0]["logprobs"] = {"top_logprobs": [named]}

    proxy.edit, sentencepiece = strip, Vocabulary(T5, load_model(T5)[1], 32128)
    server = dialects.OpenAI(
        client.Client(proxy.url, 9, 1), proxy.url[:-1], Listed(id="x"), sentencepiece
    )
    with pytest.raises(sk.ServerError, match="cannot be told apart"):
        server.ask(dialects.Query([5, 6], 5))


@pytest.mark.filterwarnings("ignore:the model put only")
def test_a_long_row_is_cut_and_a_bad_row_is_marked(llama_server):
    options = {"template": "{text}", "chat": False, "answer_start": ""}
    served = sk.Classifier(SMOL, LABELS, server=llama_server, **options)
    with pytest.warns(sk.SemkernelWarning, match="a row has no result: .* no log-probabilities"):
        result = served.classify(["I feel such great", "오늘 정말", "great joy and " * 400])
    assert result.notes[1] == ["server error"]
    assert result.truncated.tolist() == [False, False, True]
    assert np.isnan(result.probs[:, 0]).tolist() == [False, True, False]


@pytest.mark.parametrize("status", [403, 500])
def test_a_row_that_the_server_rejects_is_marked(proxy, status):
    served = sk.Classifier(SMOL, LABELS, server=proxy.url, question="Mood?")
    bad = served.question.prompts()[0].encode(FEW[1]).ids
    proxy.translate = lambda path, body, ask: {} if body["prompt"] == bad else ask(body)
    proxy.edit = lambda reply: None if reply else (status, "not this one")
    with pytest.warns(sk.SemkernelWarning, match="not this one"):
        assert served.classify(FEW[:2]).notes == [[], ["server error"]]


@pytest.mark.parametrize(
    ("given", "api"),
    [
        ("", "/v1"),
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/a", "/a/v1"),
        ("/a", "/a"),
        ("/v2/a", "/v2/a/v1"),
    ],
)
def test_a_base_url_is_taken_as_other_clients_take_it(given, api):
    def answer(request):
        request.reply(200 if request.path == f"{api}/models" else 404, '{"data": []}')

    with serving(answer) as url:
        assert source._listing(client.Client(url + given, 9, 1))[0] == url + api


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, "", "an empty reply"),
        (200, "<html>", "no JSON"),
        (200, '{"choices": []}', "no log-probabilities"),
        (200, '{"choices": [{"logprobs": {"top_logprobs": [{" joy": 5}]}}]}', "less than or equal"),
        (200, '{"choices": [{"logprobs": {"top_logprobs": [{"a": -0.1, "b": -0.1}]}}]}', "no log"),
        (200, '{"choices": [{"logprobs": {"content": [{"id": 2.5}]}}]}', "id: input should be"),
        (200, "[" * 2000, "no JSON"),
        (400, "Requested sample logprobs of 50, more than allowed", "400: Requested"),
        (500, f"Bearer {KEY}", "500: Bearer <key>"),
        (307, "", "307"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_replies_are_clear_errors(proxy, status, body, message):
    proxy.translate, proxy.edit = lambda *_: {}, lambda reply: (status, body)
    with pytest.raises(sk.ServerError, match=message):
        sk.Classifier(SMOL, LABELS, server=proxy.url).predict(FEW[:1])


def test_resume_after_the_server_fails(proxy, cli):  # noqa: F811
    write_csv(Path("in.csv"), [["text"], *zip(TEXTS[:24])])
    command = ["classify", "in.csv", "-l", "joy,fear", "-m", SMOL]
    command += ["--server", proxy.url, "-o", "out.csv", "--batch-size", "1", "--question", "Mood?"]
    asked, decode = [], load_model(SMOL)[1].decode
    proxy.translate = lambda path, body, ask: asked.append(decode(body["prompt"])) or ask(body)
    proxy.edit = lambda reply: (500, KEY) if any(TEXTS[20] in each for each in asked) else None
    assert KEY not in cli(*command, code=1).err + Path("out.csv.partial").read_text()
    proxy.edit = lambda reply: None
    assert "after 16 of 24" in cli(*command, "--resume").err
    assert [row["text"] for row in read_csv(Path("out.csv")) if row["prediction"]] == TEXTS[:24]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "mamba", "gpt_neox", "gpt2", "bloom", "mistral3"])
def test_the_head_is_read_from_a_sharded_checkpoint(tmp_path, kind, tied):
    sizes = copy.deepcopy(CONFIGS.get(kind, TINY | {"vocab_size": 400}))  # a config may edit it
    config = AutoConfig.for_model(kind, **sizes, tie_word_embeddings=tied)
    model = loading.auto_class(config, kind).from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    found = checkpoint.read_output_embeddings(str(tmp_path), loading.outline_of(str(tmp_path)))
    assert torch.equal(found, model.get_output_embeddings().weight)
