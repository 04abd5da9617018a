"""A module's state: what travels with it, and what happens when it is damaged."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import semkernel as sk
from tests.equivalence.oracle import related_embeddings

IDS = [[3, 4], [50], [77]]


@pytest.fixture(params=[sk.SemanticSoftmax, sk.LinearSemanticSoftmax])
def case(request):
    """A module, another of its kind with other options, and an input."""
    torch.manual_seed(0)
    kind, embeddings = request.param, related_embeddings(100, 8)
    is_linear = kind is sk.LinearSemanticSoftmax
    options = {"softcap": 2.0, "bias": torch.randn(100)} if is_linear else {"k": 7}
    other = kind(embeddings, [0, 1, 2], tau=0.9, temperature=2.5, **options)
    return kind(embeddings, IDS, tau=0.3), other, torch.randn(2, 8 if is_linear else 100)


@pytest.mark.parametrize("assign", [False, True])
def test_options_travel_with_the_state(case, assign):
    module, other, x = case
    module(x)
    state = safetensors.torch.load(safetensors.torch.save(other.state_dict()))
    module.load_state_dict(state, assign=assign)
    assert repr(module) == repr(other)
    assert torch.equal(module(x), other(x))


def test_the_temperature_is_shown_and_pickled(case):
    _, other, x = case
    assert "temperature=2.5" in repr(other)
    assert torch.equal(pickle.loads(pickle.dumps(other))(x), other(x))


def test_what_was_saved_without_a_temperature_has_1(case):
    module, other, x = case
    expected, state = module(x), module.state_dict()
    other.load_state_dict(state | {"_extra_state": state["_extra_state"][:2]})
    del module.temperature
    for opened in (other, pickle.loads(pickle.dumps(module))):
        assert opened.temperature == 1
        assert torch.equal(opened(x), expected)


@pytest.mark.parametrize("bad", [0, torch.nan, torch.inf])
def test_a_bad_temperature_is_refused_whether_loaded_or_set(case, bad):
    module, other, x = case
    state = other.state_dict()
    state["_extra_state"][-1] = bad
    with pytest.raises(ValueError, match="damaged: temperature"):
        module.load_state_dict(state)
    module(x)
    module.temperature = bad
    for needs_grad in (False, True):
        with pytest.raises(ValueError, match="temperature must be positive"):
            module(x.requires_grad_(needs_grad))


def test_a_table_without_label_tokens_can_be_saved():
    module, logits = sk.SemanticSoftmax.from_weights(torch.zeros(4, 2)), torch.randn(4)
    other = sk.SemanticSoftmax(torch.eye(4), [0, 1])
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    for opened in (other, pickle.loads(pickle.dumps(module)), copy.deepcopy(module).half()):
        assert opened(logits).tolist() == [0.5, 0.5]


def test_a_table_of_ones_own_has_no_tau_after_loading():
    module = sk.SemanticSoftmax(torch.eye(4), [0, 1])
    module.load_state_dict(sk.SemanticSoftmax.from_weights(torch.rand(4, 2), [0, 1]).state_dict())
    assert module.tau is None


def test_part_of_a_state_is_refused_and_changes_nothing(case):
    module, other, x = case
    before, parent = (repr(module), module(x)), torch.nn.Sequential(module)
    for name, _ in other.named_buffers():
        state = torch.nn.Sequential(other).state_dict()
        del state[f"0.{name}"]
        with pytest.raises(ValueError, match=f"lacks .'{name}'"):
            parent.load_state_dict(state, strict=False)
    assert "0.tiles" in parent.load_state_dict({}, strict=False).missing_keys
    assert repr(module) == before[0]
    assert torch.equal(module(x), before[1])


@pytest.mark.parametrize("by_way_of_meta", [False, True])
def test_an_emptied_module_is_an_error_until_it_is_loaded(case, by_way_of_meta):
    module, _, x = case
    expected, state = module(x), copy.deepcopy(module.state_dict())
    torch.nn.Sequential(module).to("meta" if by_way_of_meta else "cpu").to_empty(device="cpu")
    for emptied in (module, pickle.loads(pickle.dumps(module))):
        for needs_grad in (False, True):
            with pytest.raises(ValueError, match=r"to_empty.*load a state_dict"):
                emptied(x.clone().requires_grad_(needs_grad))
    module.load_state_dict(state)
    assert torch.equal(module(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8], ids=str)
def test_a_buffer_cast_through_data_is_an_error_that_loading_mends(case, dtype):
    module, _, x = case
    expected, state = module(x), copy.deepcopy(module.state_dict())
    for name in state.keys() - {"_extra_state", "token_ids"}:
        buffer = getattr(module, name)
        buffer.data = buffer.data.to(dtype)
        with pytest.raises(TypeError, match=f"{name} must be .* got {dtype}"):
            module(x)
        module.load_state_dict(state)
        assert torch.equal(module(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_backward_after_loading_in_inference_mode(case, assign):
    module, other, x = case
    with torch.inference_mode():
        module.load_state_dict({n: t.clone() for n, t in other.state_dict().items()}, assign=assign)
        module(x)
    grads = [
        torch.autograd.grad(each(x.requires_grad_())[:, 0].sum(), x) for each in (module, other)
    ]
    torch.testing.assert_close(*grads)


def test_a_subclass_may_have_buffers_that_are_not_saved(case):
    module, other, x = case
    module.register_buffer("absent", None)
    module.register_buffer("passing", torch.zeros(1), persistent=False)
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(x), other(x))


def test_k_may_be_set():
    embeddings, logits = related_embeddings(100, 8), torch.randn(2, 100)
    module = sk.SemanticSoftmax(embeddings, IDS, tau=0.3)
    for module.k in (None, 5, 1000):
        expected = sk.reference.semantic_softmax(logits, embeddings, IDS, k=module.k, tau=0.3)
        torch.testing.assert_close(module(logits), expected)
    module.k = 0
    with pytest.raises(ValueError, match="k must be at least 1"):
        module(logits)
    assert sk.SemanticSoftmax(embeddings, IDS).backend_in_use() == "cpu"


@pytest.mark.parametrize("n_bytes_left", [0, 20])
@pytest.mark.parametrize("freed", ["logits", "embeddings", "tiles"])
def test_freed_storage_is_an_error(freed, n_bytes_left):
    # Views into the middle of a storage, as FSDP's weights are: their addresses are never null.
    logits, embeddings = torch.zeros(2, 3, 4)[:, -1], torch.ones(3, 4, 4)[1]
    module = sk.SemanticSoftmax(embeddings, [0, 1])

    def call():
        return module(logits), sk.semantic_softmax(logits, embeddings, [0, 1])

    call()
    tensors = {"logits": logits, "embeddings": embeddings, "tiles": module.tiles}
    tensors[freed].untyped_storage().resize_(n_bytes_left)
    with pytest.raises(ValueError, match="freed"):
        call()
