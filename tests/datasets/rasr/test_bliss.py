import gzip
import math

import pytest
from audio_files import write_files

from returnn_tf.base import UserError
from returnn_tf.datasets.rasr import Lexicon, Segment, read_segments

CORPUS = """<?xml version="1.0" encoding="{}"?>
<corpus name="c">
  <speaker-description name="ann"><gender>female</gender></speaker-description>
  <speaker name="ann"/>
  <subcorpus name="s">
    <recording name="r" audio="/audio/r.wav">
      <segment name="2" start="0.5" end="1.25" track="1"><speaker name="bob"/><orth>
        grüß <noise>[cough]</noise>  &amp; <alternatives><orth>one</orth><orth>two</orth></alternatives>
        <optional>too</optional></orth></segment>
      <segment end="inf"/>
    </recording>
    <include file="parts/more.xml"/>
  </subcorpus>
</corpus>"""
MORE = '<corpus name="other"><recording name="q" audio="q.wav"><segment><orth>x</orth></segment></recording></corpus>'
LEXICON = """<lexicon>
  <phoneme-inventory>
    <phoneme><symbol>si</symbol><variation>none</variation></phoneme>
    <phoneme><symbol> a </symbol><symbol>A</symbol></phoneme>
  </phoneme-inventory>
  <lemma special="silence"><orth>[SILENCE]</orth><orth/><phon>si</phon><synt/><eval/></lemma>
  <lemma><orth>ah</orth><phon score="1.5">a  A</phon></lemma>
  <lemma><orth>ah</orth><phon score="1.5">a A</phon><phon weight="0.5">a</phon></lemma>
</lexicon>"""


def in_recording(segments):
    return f'<corpus name="c"><recording name="r" audio="a">{segments}</recording></corpus>'


@pytest.mark.parametrize(
    "content",
    [
        CORPUS.format("UTF-8").encode(),
        CORPUS.format("UTF-8").replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(CORPUS.format("ISO-8859-1").encode("latin-1")),
    ],
    ids=["plain", "windows", "gzip"],
)
def test_segments(tmp_path, content):
    write_files(tmp_path, {"c.xml": content, "parts/more.xml": MORE})
    assert list(read_segments(tmp_path / "c.xml")) == [
        Segment("c/s/r/2", "grüß [cough] & one too", "/audio/r.wav", 0.5, 1.25, 1, "bob"),
        Segment("c/s/r/2+", "", "/audio/r.wav", 0, math.inf, None, "ann"),
        Segment("c/s/q/1", "x", str(tmp_path / "parts/q.wav"), 0, math.inf, None, "ann"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (in_recording("<segment/>")[:-12], "after segment 'c/r/1':\n.*not a whole XML file.*line 1"),
        (gzip.compress(MORE.encode())[:-9], "not a whole XML file"),
        (LEXICON, "expected <corpus>"),
        ("<corpus/>", "lacks the attribute 'name'"),
        ('<corpus name="c"><include file="c.xml"/></corpus>', "includes nest more than 16 deep"),
        ('<corpus name="c"><segment/></corpus>', "outside any <recording>"),
        (in_recording('<segment start="1,5"/>'), "segment 'c/r/1':\n.*expected seconds"),
        (in_recording('<segment start="2" end="1"/>'), "expected seconds"),
        (in_recording('<segment name="a"/>' * 2), "two segments of this name"),
        (in_recording("<a>" * 100000), "nest more than 64 deep"),
    ],
    ids=range(10),
)
def test_a_bad_corpus_is_explained(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"(?s)c\.xml'.*{message}"):
        list(read_segments(write_files(tmp_path, {"c.xml": content}) / "c.xml"))


def test_lexicon(tmp_path):
    lexicon = Lexicon(write_files(tmp_path, {"l.gz": gzip.compress(LEXICON.encode())}) / "l.gz")
    assert (lexicon.phoneme_list, lexicon.special) == (["si", "a"], {"silence": "[SILENCE]"})
    assert lexicon.phonemes["a"] == {"index": 1, "symbol": "a", "variation": "context"}
    assert lexicon.lemmas[""] == {"orth": "", "phons": [{"phon": "si", "score": 0}]}
    assert lexicon.lemmas["ah"]["phons"] == [{"phon": "a A", "score": 1.5}, {"phon": "a", "score": math.log(2)}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a  A", "a o", "lemma 'ah':\n.*unknown phoneme 'o'"),
        ('"0.5"', '"0"', "weight above 0"),
        ("<symbol>A", "<symbol>si", "phoneme 2:\n.*symbol of its own"),
        ("none", "some", "unknown variation"),
    ],
)
def test_a_bad_lexicon_is_explained(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        Lexicon(write_files(tmp_path, {"l.xml": LEXICON.replace(old, new)}) / "l.xml")


def test_names_may_be_empty_and_only_plain_spaces_part_words(tmp_path):
    path = tmp_path / "c.xml"
    path.write_text('<corpus name=""/>')
    assert not list(read_segments(path))
    segment = '<segment name=""><speaker name=""/><orth> a&#xA0;b\n c&#x2028;</orth></segment>'
    path.write_text(
        f'<corpus name=""><subcorpus name=""><recording name="r">{segment}</recording></subcorpus></corpus>'
    )
    assert [(each.name, each.speaker, each.orth) for each in read_segments(path)] == [("//r/", "", "a\xa0b c\u2028")]


@pytest.mark.parametrize("start", ["", "<recording name='", "<!--", "<recording name='r'><segment><orth>"])
def test_an_endless_line_is_refused_early(tmp_path, start):
    megabyte = gzip.compress(b"x" * 2**20)
    (path := tmp_path / "c.xml.gz").write_bytes(gzip.compress(f"<corpus name='c'>{start}".encode()) + 3072 * megabyte)
    with pytest.raises(UserError, match="more than 16 MiB without a <segment>"):
        list(read_segments(path))
