from argparse import Namespace

import pytest

from benchmarks.kernel import contenders
from benchmarks.kernel.cases import SUITES, Case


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
        for turn, name in enumerate(_one_pass(case, options) * options.passes)
        for mode in contenders.modes(name, options.device)
    ]
    metafunc.parametrize(("case", "name", "mode"), turns)


def _one_pass(case: Case, options: Namespace) -> list[str]:
    """On a CPU we and the floor take more turns: a shared memory bus changes within a second."""
    names = contenders.names(case, options.device, options.compile_all)
    close = [name for name in names if name.startswith(("sum", "amax", *contenders.FORMS))]
    return names + close * (9 if options.device == "cpu" else 0)
