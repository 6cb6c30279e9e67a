"""From bytes to text, lines and words."""

import codecs
import gzip
import io
import random

import pytest

from returnn_tf.base import UserError, files
from returnn_tf.base.config_formats import format_of
from returnn_tf.base.files import read_bytes, read_line_blocks, read_text, with_extension
from returnn_tf.base.text import decode, decode_blocks, split_lines, split_words, trim

ALPHABET = "ab ä😀\t\n\r\f\v\x1c\x85\xa0\u2028\u3000"
ENCODINGS = {b"": "utf-8", codecs.BOM_UTF8: "utf-8", codecs.BOM_LE: "utf-16-le", codecs.BOM_BE: "utf-16-be"}


def random_texts():
    rng = random.Random(0)
    return ["".join(rng.choices(ALPHABET, k=rng.randrange(12))) for _ in range(300)]


def test_lines_and_words_are_those_of_the_bytes():
    for text in random_texts():
        assert split_lines(text) == [line.decode() for line in text.encode().splitlines()]
        assert split_words(text) == [word.decode() for word in text.encode().split()]
        assert trim(text) == text.encode().strip().decode()


@pytest.mark.parametrize("mark", ENCODINGS)
def test_a_stream_may_be_cut_anywhere(mark):
    for size, text in enumerate(random_texts()):
        content, step = mark + text.encode(ENCODINGS[mark]), size % 5 + 1
        blocks = [content[start : start + step] for start in range(0, len(content), step)]
        assert "".join(decode_blocks(blocks, "")) == decode(content, "") == io.StringIO(text, newline=None).read()


@pytest.mark.parametrize("step", [1, 2, 99])
def test_an_error_names_the_line(step):
    content = b"a\rb\r\nc\nd\xe4e\n"
    with pytest.raises(UserError, match="here, line 4:\n  this is not UTF-8 text"):
        list(decode_blocks([content[start : start + step] for start in range(0, len(content), step)], "here"))


def test_lines_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 3)
    for text in random_texts()[:60]:
        (tmp_path / "file").write_bytes(gzip.compress(text.encode()))
        assert [line for lines, _ in read_line_blocks(tmp_path / "file") for line in lines] == split_lines(text)


@pytest.mark.parametrize("read", [read_bytes, read_text])
def test_limits_of_gzipped_files(read, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ANY_RATIO_UP_TO", 2**20)
    # The damaged end shows that it is never reached.
    (path := tmp_path / "file").write_bytes(gzip.compress(b"a" * 2**23)[:-9])
    with pytest.raises(UserError, match="unpacks to more than 250 times its size"):
        read(path)
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    path.write_bytes(gzip.compress(b"a" * 1001))
    with pytest.raises(UserError, match="unpacks to more than 1 GiB"):
        read(path)
    path.write_bytes(b"a" * 1001)
    assert len(read(path)) == 1001


def test_extensions_in_any_letter_case(tmp_path):
    (tmp_path / "a[1].GZ").touch()
    assert with_extension(tmp_path / "a[1]", ".gz") == tmp_path / "a[1].GZ"
    assert with_extension(tmp_path / "a[1]", ".pkl") == tmp_path / "a[1].pkl"
    assert format_of("SETUP.PY", "print 1") == "python"
