import pytest

from semkernel.files.answers import Answered
from semkernel.scoring.labels import LabelSet


def answered(*answers):
    return Answered(list(range(len(answers))), ["a text"] * len(answers), list(answers))


@pytest.mark.parametrize(
    "both",
    [
        "price|quality",
        "price; quality",
        "price, quality",
        "[price, quality]",
        "price\nquality",
        "['price', 'quality']",
        "('price', 'quality')",
        '{"price","quality"}',
        "['price' 'quality']",
    ],
)
def test_several_labels_as_people_write_them(both):
    found = answered(both, "price", "")
    assert found.labels(multi_label=True) == ["price", "quality"]
    assert found.matched(LabelSet(["price", "quality"]), True).y == [[1, 1], [1, 0], [0, 0]]


def test_a_comma_may_be_part_of_a_label():
    found = answered("food, drink|travel", "food, drink")
    with pytest.raises(ValueError, match="'food, drink' may be one label or several"):
        found.labels(multi_label=True)
    assert found.matched(LabelSet(["Food, drink", "travel"]), True).y == [[1, 1], [1, 0]]


@pytest.mark.parametrize("marks", ["[1,0,1]", "[1. 0. 1.]", "1|0|1", "[True, False, True]"])
def test_zeros_and_ones_are_marks_and_not_labels(marks):
    found = answered(marks, "[0, 0, 0]", "NA")
    with pytest.raises(ValueError, match="give --labels, in that order"):
        found.labels(multi_label=True)
    with pytest.raises(ValueError, match="3 zeros and ones, for 2 labels"):
        found.matched(LabelSet(["a", "b"]), True)
    assert found.matched(LabelSet(["a", "b", "c"]), True).y == [[1, 0, 1], [0, 0, 0]]
