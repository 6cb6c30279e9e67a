import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets.core.labels import require_same_labels


@pytest.mark.parametrize("other", ["12", "123", "102", "_01", "_0"])
def test_digits_are_real_labels(other):
    for first, second in (("012", other), (other, "012")):
        with pytest.raises(UserError, match="differ between A and B"):
            require_same_labels("classes", [*first], [*second], "A and B")


def test_placeholders_fit_names_but_names_do_not_fit_others():
    for placeholders in (["0", "1", "2", "3"], [f"classes-class-{n}" for n in range(4)]):
        for names in ("abcd", "ab", "01", "abc0"):
            require_same_labels("classes", placeholders, [*names], "A and B")
    with pytest.raises(UserError, match="the id 3 is 'd' and '0'"):
        require_same_labels("classes", [*"abcd"], [*"abc0"], "A and B")
