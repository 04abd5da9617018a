import pytest

from benchmarks.kernel import contenders
from benchmarks.kernel.cases import SUITES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--suite", choices=SUITES, default="headline")
    parser.addoption("--device", choices=contenders.BACKENDS, default="cpu")
    parser.addoption("--passes", type=int, default=5)
    parser.addoption("--compile-all", action="store_true")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Contenders take turns in several passes, so that a slow spell hits them all."""
    options = metafunc.config.option
    turns = [
        pytest.param(case, name, mode, id=f"{case.name}-{name}-{mode}-{turn}")
        for case in SUITES[options.suite]
        for turn in range(options.passes)
        for name in contenders.names(case, options.device, options.compile_all)
        for mode in contenders.modes(name, options.device)
    ]
    metafunc.parametrize(("case", "name", "mode"), turns)
