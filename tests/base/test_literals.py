"""The parser of Python-style data files, against Python's own."""

import ast
import json
import math
import pprint
import random
import tracemalloc
import warnings

import pytest

from returnn_tf.base import UserError
from returnn_tf.base.literals import parse_literal


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices("ab '\"\\\n#,:[]ä😀\u2028", k=rng.randrange(9)))

    def items():
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]

    makers = [text, lambda: text().encode(), lambda: rng.randint(-99, 99), lambda: rng.choice([None, True, False])]
    makers += [lambda: rng.uniform(-9, 9) * 10 ** rng.randint(-20, 20), lambda: rng.choice([1e-5, 1e22])]
    containers = [items, lambda: tuple(items()), lambda: {f"{n}{text()}": item for n, item in enumerate(items())}]
    return rng.choice(makers + containers * 2 if depth < 3 else makers)()


def test_what_python_prints_is_read_back():
    rng = random.Random(0)
    for _ in range(500):
        value = random_value(rng)
        for text in (repr(value), ascii(value), pprint.pformat(value, width=12)):
            assert repr(parse_literal(text, "")) == repr(ast.literal_eval(text))


def test_a_damaged_text_is_refused_or_read_as_python_reads_it():
    rng, num_refused = random.Random(1), 0
    for _ in range(3000):
        text = repr([random_value(rng)])
        place = rng.randrange(len(text))
        text = text[:place] + rng.choice(["", *"()[]{},:'\"-=#.0x "]) + text[place + rng.randrange(2) :]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of unknown escapes
            try:
                value = parse_literal(text, "")
            except UserError:
                num_refused += 1
            else:
                assert repr(value) == repr(ast.literal_eval(text)), text
    assert 1000 < num_refused < 2800


@pytest.mark.parametrize(
    "text",
    [
        "\n {u'a' : 1 , # it's [\n 'b':r'\\n',}\n# end",
        "1, 2",
        "(1)",
        "(1,)",
        "()",
        "[0x1F, 1_000, .5, 1E3, - 2]",
        "'''a\n'b'''",
    ],
)
def test_what_people_type(text):
    assert parse_literal(text, "") == ast.literal_eval(text.strip())


def test_what_python_lacks():
    text = "[np.float32(-1.5), -inf, float('-inf'), -float('inf'), Pair(1, second = [2]), nan]"
    *values, last = parse_literal(text, "", {"Pair": lambda first, second: (first, second)})
    assert values == [-1.5, -math.inf, -math.inf, -math.inf, (1, [2])]
    assert math.isnan(last)
    assert parse_literal(json.dumps({"😀": 1}), "") == {"😀": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1,\n__import__('os')]", 'line 2:\n  expected plain data, found "__import__'),
        ("{'a': 1\n'b': 2}", "line 2:\n.*a comma is missing before \"'b'"),
        ("{'a': [1,\n2", "line 2:\n.*a '\\[' is never closed"),
        ("{'a': 'b", "a string is never closed"),
        ("{'a': 1,\n'a': 2}", "line 2:\n  the key 'a' comes twice"),
        ("{[]: 1}", "this is not plain data"),
        ("float('x')", "this is not plain data"),
        ("[" * 201 + "]" * 201, "nested too deeply"),
        ("# nothing", "holds no value"),
    ],
)
def test_errors(text, message):
    with pytest.raises(UserError, match=message):
        parse_literal(text, "file")


def test_an_n_best_list_takes_little_more_memory_than_its_value():
    text = repr({f"seq-{n}": [(-1.5 * k, "some words " * 5) for k in range(10)] for n in range(100)})
    tracemalloc.start()
    value = parse_literal(text, "")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(value) == 100
    assert peak < 1.5 * kept
