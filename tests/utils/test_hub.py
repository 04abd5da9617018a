import pytest

from semkernel._utils.hub import file_if_any
from tests.conftest import MINILM, ROOT


@pytest.mark.parametrize(
    "model", [str(ROOT), pytest.param(MINILM, marks=pytest.mark.hub)], ids=["folder", "hub"]
)
def test_a_file_is_found_and_a_missing_one_is_none(model):
    assert file_if_any(model, "README.md" if model == str(ROOT) else "config.json")
    assert file_if_any(model, "adapter_config.json") is None
