"""The private names that we use exist, we survive their loss, and only `_utils/private` has any."""

import ast
import inspect
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, RecurrentGemmaConfig

import semkernel as sk
from semkernel._utils.private import torch as private_torch
from semkernel._utils.private import transformers as private_transformers
from semkernel.models.architecture import packable_length
from semkernel.ops import registration, validation
from tests.conftest import ROOT
from tests.equivalence.oracle import assert_close, related_embeddings
from tests.models.test_output_head import TINY, tiny_llama

PACKAGE = ROOT / "semkernel"
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}  # public, in spite of their spelling
C_NAMES = [
    "_len_torch_dispatch_stack",
    "_get_tracing_state",
    "_are_functorch_transforms_active",
    "_AutoDispatchBelowAutograd",
]


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_tracing_and_transforms_are_told_from_a_plain_call():
    seen = []

    def look(x):
        seen.append(private_torch.is_plain_eager(torch.ones(1)))
        return x + 1

    look(torch.ones(1))
    torch.vmap(look)(torch.ones(1))
    with FlopCounterMode(display=False):
        look(torch.ones(1))
    assert seen == [True, False, False]


def test_forward_mode_and_torch_func_count_as_transforms():
    seen = [private_torch.is_transformed()]
    torch.func.grad(lambda x: seen.append(private_torch.is_transformed()) or x)(torch.tensor(1.0))
    with torch.autograd.forward_ad.dual_level():
        seen += [private_torch.is_transformed(), private_torch.is_plain_eager(torch.ones(1))]
    assert seen == [False, True, True, False]


def test_the_raw_stream():
    if torch.cuda.is_available():
        stream = private_torch.current_stream(torch.device("cuda", 0))
        assert stream == torch.cuda.current_stream(0).cuda_stream
    else:  # a CPU build lacks the function, but its stubs are those of every build
        stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
        assert "def _cuda_getCurrentRawStream(device" in stubs.read_text()


def test_a_modules_insides():
    module = torch.nn.BatchNorm1d(1)
    assert private_torch.uncompiled(torch.compile(module)) is module
    assert private_torch.buffers_of(module)["running_mean"] is module.running_mean
    with module.register_forward_pre_hook(lambda *_: None):
        assert private_torch.has_pre_hooks(module)
    assert not private_torch.has_pre_hooks(module)
    other = torch.nn.Identity()
    assert not private_torch.is_compiled_in_place(other)
    other.forward = torch.compile(other.forward)
    module.compile()
    assert all(map(private_torch.is_compiled_in_place, (module, other)))
    assert module._non_persistent_buffers_set == set()
    assert parameters(module._apply) == ["fn", "recurse"]
    assert parameters(module._load_from_state_dict)[:2] == ["state_dict", "prefix"]


def test_attention_and_recurrence_are_recognised():
    model = tiny_llama()
    assert private_transformers.takes_any_mask(model)
    model.set_attn_implementation("flex_attention")
    assert not private_transformers.takes_any_mask(model)

    config = RecurrentGemmaConfig(vocab_size=99, lru_width=32, **TINY | {"num_hidden_layers": 3})
    assert not packable_length(AutoModelForCausalLM.from_config(config))


def test_the_hooks_that_capture_hidden_states_come_off_and_a_users_stay():
    model, ids = tiny_llama(), torch.tensor([[1, 2]])
    own = model.model.layers[0].register_forward_hook(lambda *_: None)
    for _ in range(2):  # they must go on again, too
        with private_transformers.removing_capture_hooks(model):
            states = model(ids, output_hidden_states=True).hidden_states
        assert len(states) == model.config.num_hidden_layers + 1
        assert [key for each in model.modules() for key in each._forward_hooks] == [own.id]


@pytest.fixture(params=[*C_NAMES, "_current_level"])
def lost(request, monkeypatch):
    """Loads our module anew while torch lacks one name, and has the package use that copy."""
    owner = torch._C if request.param in C_NAMES else torch.autograd.forward_ad
    with monkeypatch.context() as patch:
        patch.delattr(owner, request.param)
        with pytest.warns(sk.SemkernelWarning, match=f"lacks {request.param}, .* slower route"):
            without = runpy.run_path(private_torch.__file__)
    for name in ("is_plain_eager", "is_transformed", "below_autograd"):
        monkeypatch.setattr(registration, name, without[name])
    monkeypatch.setattr(validation, "is_plain_eager", without["is_plain_eager"])


@pytest.mark.usefixtures("lost")
@pytest.mark.parametrize("form", ["fused", "prepared"])
def test_values_and_derivatives_survive_the_loss_of_a_name(form):
    logits, embeddings, ids = torch.randn(2, 100), related_embeddings(100, 8), [3, [5, 6]]
    options = {"k": 9, "tau": 0.3}
    theirs = partial(sk.reference.semantic_softmax, output_embeddings=embeddings, **options)
    fused = partial(sk.semantic_softmax, output_embeddings=embeddings, **options)
    theirs, fused = (partial(each, label_token_ids=ids) for each in (theirs, fused))
    ours = fused if form == "fused" else sk.SemanticSoftmax(embeddings, ids, **options)
    assert not registration.can_skip_the_op(logits)
    for transform in (
        lambda function: function(logits),
        lambda function: torch.inference_mode()(function)(logits),
        lambda function: torch.autograd.functional.jacobian(function, logits),
        lambda function: torch.func.jacfwd(function)(logits),
    ):
        assert_close(transform(ours), transform(theirs))


def test_the_public_stream_serves_without_the_raw_one(monkeypatch):
    monkeypatch.setattr(private_torch, "_raw_stream", None)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=device.index + 7)
    )
    assert private_torch.current_stream(torch.device("cuda", 1)) == 8


def test_a_module_without_torchs_insides_gets_the_cautious_answers():
    norm = torch.nn.BatchNorm1d(1)
    bare = SimpleNamespace(forward=norm.forward, named_buffers=norm.named_buffers)
    assert private_torch.is_compiled_in_place(bare)
    assert private_torch.has_pre_hooks(bare)
    assert private_torch.buffers_of(bare)["running_mean"] is norm.running_mean


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_write_to_the_weights_is_noticed(is_counted, monkeypatch):
    layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    assert isinstance(layer.weight._version, int)
    if not is_counted:
        monkeypatch.setattr(torch.nn.Parameter, "_version", None, raising=False)
    before = private_torch.weights_version(layer)
    assert private_torch.weights_version(layer) == before
    with torch.no_grad():
        layer.weight.copy_(layer.weight.flip(0))
    assert private_torch.weights_version(layer) != before


def test_a_model_that_hides_its_attention_is_not_packed():
    config = SimpleNamespace(get_text_config=SimpleNamespace)
    assert not private_transformers.takes_any_mask(SimpleNamespace(config=config))


def test_capture_hooks_of_an_unknown_name_stay_with_their_mark():
    model, ids = tiny_llama(), torch.tensor([[1, 2]])
    for _ in range(2):
        with private_transformers.removing_capture_hooks(model):
            states = model(ids, output_hidden_states=True).hidden_states
            for hook in (x for each in model.modules() for x in each._forward_hooks.values()):
                hook.__name__ = "renamed"
        assert len(states) == model.config.num_hidden_layers + 1


def test_rays_switches():
    from ray._private import node, ray_constants

    from semkernel._utils.private.ray import kept_local

    start = node.Node.start_api_server
    with kept_local():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert node.Node.start_api_server is not start


def private_names(tree):
    """Those that a module defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                defined.add(name)
            case ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.AnnAssign(target=ast.Name(name)):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.Call(func=ast.Name("getattr"), args=[_, ast.Constant(name), *_]):
                used.add(name)
            case ast.ImportFrom(module=name) if not name.startswith("semkernel"):
                used.update(name.split("."))
    return defined, {name for name in used if name.startswith("_") and not name.endswith("__")}


def test_no_other_module_uses_a_private_name():
    found = {path: private_names(ast.parse(path.read_text())) for path in PACKAGE.rglob("*.py")}
    ours = NAMED_TUPLES.union(*(defined for defined, _ in found.values()))
    users = {
        path.relative_to(PACKAGE).as_posix() for path, (_, used) in found.items() if used - ours
    }
    assert users == {f"_utils/private/{name}.py" for name in ("ray", "torch", "transformers")}
