import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets.text.cleaners import get_post_processor


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        (None, " A ", " A "),
        ("basic_cleaners", " A \t B", "a b"),
        ("english_cleaners", "Dr. No paid $1,200.01.", "doctor no paid twelve hundred dollars, one cent."),
        (
            "english_cleaners",
            "22nd 1905 2003 007 3.14",
            "twenty-second nineteen oh five two thousand three zero zero seven three point fourteen",
        ),
        ("english_cleaners_keep_special", "[NOISE] Mrs. <UNK> A[B]", "[NOISE] misses <UNK> a[b]"),
        (["lowercase", lambda text: text * 2], "Ab", "abab"),
        ("lowercase, get_remove_chars(',b'), get_replace('a', \"it's\")", "A,B c", "it's c"),
    ],
)
def test_cleaning(option, text, expected):
    assert get_post_processor(option)(text) == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("english_cleaner", "Did you mean 'english_cleaners'"),
        ("print('x')", "expected plain data"),
        (str.split, "not a string"),
        ("normalize_numbers", "more than 36 digits"),
    ],
)
def test_mistakes_are_named(option, message):
    with pytest.raises(UserError, match=message):
        get_post_processor(option)("1" * 37)
