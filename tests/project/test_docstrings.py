"""Every public name has a docstring that describes its arguments, and its example runs."""

import doctest
import inspect
import re
import textwrap

import pytest

from tests.project.public import MEMBERS, NAMES

PUBLIC = NAMES | MEMBERS
# Its own: `inspect.getdoc` would pass a base class's off as it.
DOCSTRINGS = {name: inspect.cleandoc(value.__doc__ or "") for name, value in PUBLIC.items()}
EXAMPLES = {name: text for name, text in DOCSTRINGS.items() if ">>> " in text}


def sections(docstring):
    """A Google-style docstring's parts by their headings. The description's heading is ""."""
    parts = ["", *re.split(r"^(Args|Attributes|Returns|Raises|Examples):\n", docstring, flags=re.M)]
    return dict(zip(parts[::2], map(textwrap.dedent, parts[1::2]), strict=True))


def described(section):
    """The names in lines such as `k, tau: ...`."""
    return {name for names in re.findall(r"^(\S.*?):", section, re.M) for name in names.split(", ")}


def downloads(docstring):
    return any(name in docstring for name in ("google/", "distilbert/", "HuggingFaceTB/"))


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_results_are_described(name):
    value, parts = PUBLIC[name], sections(DOCSTRINGS[name])
    is_class = inspect.isclass(value)
    assert parts[""]
    assert ("Examples" in parts) == (name in EXAMPLES)
    if name in NAMES and not (is_class and issubclass(value, tuple | Exception)):
        assert name in EXAMPLES
    is_error = is_class and issubclass(value, Exception)
    if not (is_error or isinstance(value, property) or hasattr(value, "from_model")):
        heading = "Attributes" if is_class and "__match_args__" in vars(value) else "Args"
        assert described(parts.get(heading, "")) == {*inspect.signature(value).parameters} - {
            "self"
        }
    returned = getattr(value, "__annotations__", {}).get("return")
    assert ("Returns" in parts) == (returned is not None)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.hub] * downloads(x)) for name, x in EXAMPLES.items()],
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert (results.failed, results.attempted > 0) == (0, True)
