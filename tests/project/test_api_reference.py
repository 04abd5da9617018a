"""Every public name is documented, its example runs, and docs/api.md says the same."""

import doctest

import pytest

from scripts import api_reference
from scripts.api_reference import items, sections

ENTRIES = {entry.title: entry for entry in api_reference.entries()}
EXAMPLES = {title: entry for title, entry in ENTRIES.items() if ">>> " in entry.docstring}


def downloads(entry):
    return any(name in entry.docstring for name in ("google/", "distilbert/", "HuggingFaceTB/"))


def test_the_page_is_up_to_date():
    advice = "run: scripts/run python scripts/api_reference.py"
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render(), advice


@pytest.mark.parametrize("title", ENTRIES)
def test_arguments_and_results_are_documented(title):
    entry = ENTRIES[title]
    parts, signature = sections(entry.docstring), entry.signature()
    assert parts[""]
    is_a_result = isinstance(entry.value, type) and issubclass(entry.value, tuple | Exception)
    assert title in EXAMPLES or "." in entry.name or is_a_result
    if signature is not None:
        is_record = (
            "__match_args__" in vars(entry.value) if isinstance(entry.value, type) else False
        )
        listed = items(parts.get("Attributes" if is_record else "Args", ""))
        assert {name for names in listed for name in names.split(", ")} == {*signature.parameters}
    returned = getattr(entry.value, "__annotations__", {}).get("return")
    assert ("Returns" in parts) == (returned is not None)


@pytest.mark.parametrize(
    "title",
    [pytest.param(t, marks=[pytest.mark.hub] * downloads(entry)) for t, entry in EXAMPLES.items()],
)
def test_the_example_runs(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = EXAMPLES[title].docstring
    example = doctest.DocTestParser().get_doctest(text, {}, title, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert (results.failed, results.attempted > 0) == (0, True)
