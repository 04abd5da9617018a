"""Files of labels and tasks."""

import pytest

from semkernel.cli.label_options import given_labels
from semkernel.cli.small_files import parse_yaml
from semkernel.cli.task import Task


def test_labels_on_one_line(tmp_path):
    (path := tmp_path / "a.yaml").write_text("labels: joy, anger, fear\n")
    assert list(Task.read(path).labels.words) == ["joy", "anger", "fear"]
    assert list(given_labels(None, path).words) == ["joy", "anger", "fear"]


@pytest.mark.parametrize("text", ["{fraud: Theft, scams and phishing}", "[fraud: Theft, scams]"])
def test_a_comma_that_cuts_a_description_is_named(text):
    with pytest.raises(ValueError, match="a comma ends 'Theft'; put the text in quotes"):
        parse_yaml(text)


def test_other_commas_and_small_aliases_pass():
    text = "[{a: 'x, y', b: }, {a, b}, {a: x, b: , c: [d, e]}, [{a: x}, b], &n [1], *n]"
    assert parse_yaml(text) == [
        {"a": "x, y", "b": None},
        {"a": None, "b": None},
        {"a": "x", "b": None, "c": ["d", "e"]},
        [{"a": "x"}, "b"],
        ["1"],
        ["1"],
    ]


def test_what_is_too_large_is_refused(tmp_path):
    levels = (f"&a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(9))
    with pytest.raises(ValueError, match="aliases written out it has over 1,000,000"):
        parse_yaml(f"[&a0 {'x' * 100}, {', '.join(levels)}]")
    (path := tmp_path / "labels.txt").write_text("joy\n" * 250_001)
    with pytest.raises(ValueError, match=r"labels\.txt: .* may have 1,000,000 bytes"):
        given_labels(None, path)
