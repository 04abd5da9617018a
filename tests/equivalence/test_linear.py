"""`LinearSemanticSoftmax` against the whole head, followed by the reference with `k=None`."""

import pytest
import torch

import semkernel as sk
from benchmarks.memory import peak_extra_bytes
from tests.conftest import SMOL, load_model
from tests.equivalence.oracle import DTYPES, assert_close, related_embeddings

IDS = [[3, 4], [50], [77, 9]]


def reference(hidden, embeddings, ids, tau=0.8, bias=0, logit_scale=1, softcap=None, temperature=1):
    logits = (hidden.double() @ embeddings.double().T + bias) * logit_scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    return sk.reference.semantic_softmax(
        logits / temperature, embeddings.double(), ids, k=None, tau=tau
    )


def layer_on(target, embeddings, ids, **options):
    layer = sk.LinearSemanticSoftmax(embeddings, ids, backend=target.backend, **options)
    return layer.to(target.device)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 2), (0,), (2, 0)], ids=str)
def test_any_leading_shape(target, leading):
    hidden, embeddings = torch.randn(*leading, 24), related_embeddings(300, 24)
    probs = layer_on(target, embeddings, IDS)(hidden.to(target.device))
    assert probs.dtype == torch.float32
    assert_close(probs, reference(hidden, embeddings, IDS))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tau", "softcap", "temperature"),
    [(0.0, None, 1), (0.9, 3.0, 1), (1 - 2**-24, 30.0, 1), (0.5, 3.0, 2.5)],
)
def test_values_and_gradients(target, dtype, tau, softcap, temperature):
    hidden, embeddings = torch.randn(3, 24).to(dtype), related_embeddings(300, 24, dtype)
    options = {
        "tau": tau,
        "bias": torch.randn(300).to(dtype),
        "logit_scale": 0.7,
        "softcap": softcap,
        "temperature": temperature,
    }
    layer = layer_on(target, embeddings, IDS, **options)
    exact = hidden.double().requires_grad_()
    expected = reference(exact, embeddings, IDS, **options)
    assert_close(layer(hidden.to(target.device)), expected)
    ours = hidden.float().to(target.device).requires_grad_()
    grads = torch.autograd.grad([layer(ours)[:, 0].sum(), expected[:, 0].sum()], [ours, exact])
    assert_close(*grads)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_state_that_is_not_finite_gives_nan_and_harms_no_other(target, softcap):
    hidden, embeddings = torch.randn(4, 8), torch.rand(100, 8)
    hidden[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    probs = layer_on(target, embeddings, IDS, softcap=softcap)(hidden.to(target.device))
    assert probs[:3].isnan().all()
    assert_close(probs[3], reference(hidden[3], embeddings, IDS, softcap=softcap))


def test_autocast_and_reduced_precision_do_not_reach_the_result(target):
    hidden, embeddings = torch.randn(64, 64), related_embeddings(100, 64)
    layer, expected = layer_on(target, embeddings, IDS), reference(hidden, embeddings, IDS)
    hidden = hidden.to(target.device)[: 2 if target.simulated else None]
    with torch.autocast(target.device, torch.bfloat16):
        assert_close(layer.half()(hidden), expected[: len(hidden)])
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(layer(hidden), expected[: len(hidden)])
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_compiles_as_one_graph():
    embeddings = related_embeddings(100, 8)
    torch.compiler.reset()
    layer = torch.compile(sk.LinearSemanticSoftmax(embeddings, IDS, softcap=9), fullgraph=True)
    for length in (3, 5):
        hidden = torch.randn(2, length, 8)
        assert_close(layer(hidden), reference(hidden, embeddings, IDS, softcap=9))


def test_a_long_text_makes_no_tensor_of_all_its_logits():
    embeddings, hidden = torch.rand(20_000, 4), torch.randn(6000, 4)
    layer = sk.LinearSemanticSoftmax(embeddings, [0, 1], tau=0)
    assert len(layer.token_ids) == len(embeddings)  # the worst case: every token votes
    found = []
    extra = peak_extra_bytes(lambda: found.append(layer(hidden)), "cpu")
    assert (extra or 0) < 4 * len(hidden) * len(embeddings) / 3
    assert_close(found[0][::500], reference(hidden[::500], embeddings, [0, 1], tau=0))


@pytest.mark.hub
def test_every_position_of_a_real_text():
    model, tokenizer = load_model(SMOL)
    ids = [tokenizer.encode(word)[0] for word in (" joy", " anger", " fear")]
    inputs = tokenizer("We won the cup! The feeling in the room was pure", return_tensors="pt")
    layer = sk.LinearSemanticSoftmax(model.lm_head.weight, ids, tau=0.65)
    assert 3 < len(layer.token_ids) < 200
    with torch.no_grad():
        probs, logits = layer(model.model(**inputs).last_hidden_state), model(**inputs).logits
    assert_close(probs, sk.SemanticSoftmax(model.lm_head.weight, ids, k=None, tau=0.65)(logits))
    assert probs[0, -1].argmax() == 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hidden", torch.zeros(2, 10), ValueError),
        ("hidden", torch.tensor(1.0), ValueError),
        ("hidden", torch.zeros(4).double(), TypeError),
        ("hidden", [0.0] * 4, TypeError),
        ("bias", torch.zeros(9), ValueError),
        ("bias", torch.full((10,), torch.nan), ValueError),
        ("bias", True, TypeError),
        ("softcap", 0, ValueError),
        ("logit_scale", torch.inf, ValueError),
        ("tau", 1, ValueError),
        ("temperature", 0, ValueError),
    ],
)
def test_errors_name_the_argument(name, value, error):
    options = {"hidden": torch.zeros(4), name: value}
    hidden = options.pop("hidden")
    with pytest.raises(error, match=name):
        sk.LinearSemanticSoftmax(torch.rand(10, 4), [0, 1], **options)(hidden)
