"""The private names that we use still exist, and only `_utils/private` uses any."""

import ast
import inspect
from pathlib import Path

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, RecurrentGemmaConfig

from semkernel._utils.private import torch as private_torch
from semkernel._utils.private import transformers as private_transformers
from semkernel.models.architecture import packable_length
from tests.conftest import ROOT
from tests.models.test_output_head import TINY, tiny_llama

PACKAGE = ROOT / "semkernel"
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}  # public, in spite of their spelling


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


def test_a_missing_file_is_none():
    # `cached_file` would take a keyword that it does not know without a word.
    assert "_raise_exceptions_for_missing_entries" in parameters(
        transformers.utils.hub.cached_files
    )
    assert private_transformers.file_if_any(str(ROOT), "model.safetensors") is None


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
