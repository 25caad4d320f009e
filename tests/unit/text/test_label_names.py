import pytest

from clozekit.text.label_names import convert_label_names, infer_label_type


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["-1", "0", "10"], [-1, 0, 10]),
        (["0.0", "1.0"], [0, 1]),
        (["False", "TRUE"], [False, True]),
        (["1.5", "2"], [1.5, 2.0]),
        *((names, names) for names in (["007", "8"], ["1.1", "1.10"], ["0", "a"], ["0", "true"], ["1", "9" * 20])),
    ],
)
def test_labels_are_values_only_if_all_have_one_type(names, expected):
    assert repr(convert_label_names(names, infer_label_type(names))) == repr(expected)


def test_type_that_does_not_fit_the_labels_is_ignored():
    assert convert_label_names(["neg", "pos"], "integer") == ["neg", "pos"]
