"""The files that transcripts are written to."""

import json

from returnn_tf.datasets.corpora import Utterance
from returnn_tf.speech.formats import FORMATS, Entry
from returnn_tf.speech.transcript import Transcript, Word


def entry(timed, separator=" ", seconds=2.0, **utterance):
    words = [Word(text, start, end, 0.5) for text, start, end in timed]
    transcript = Transcript(separator.join(word.text for word in words), words)
    return Entry(Utterance("my id", None, "in/my talk.wav", **utterance), transcript, seconds)


def written(name, *entries):
    return "".join(FORMATS[name].write(entries))


SEGMENT = entry([("say", 0.25, 0.5), ('"é"', 0.5, 1.0)], start=3600.0)
FAILED = SEGMENT._replace(transcript=None)


def test_lines():
    assert written("txt", FAILED, SEGMENT) == '\nsay "é"\n'
    assert written("kaldi", FAILED, SEGMENT, entry([])) == 'my_id say "é"\nmy_id\n'
    expected = 'my_talk 1 3600.250 0.250 say 0.500\nmy_talk 1 3600.500 0.500 "é" 0.500\n;; my_talk 2 no words\n'
    assert written("ctm", FAILED, SEGMENT, entry([], channel=1)) == expected


def test_json():
    assert json.loads(written("json", FAILED)) == []
    first, second = json.loads(written("json", SEGMENT, FAILED, entry([])))
    assert first["words"][1] == {"text": '"é"', "start": 3600.5, "end": 3601.0, "confidence": 0.5}
    assert second == {"id": "my id", "text": "", "language": None, "words": []}


def test_subtitles_end_at_sentences_and_pauses():
    other = entry([("Hi.", 0, 0.2), ("So", 0.3, 0.5), ("then", 0.5, 0.7), ("on", 3, 3.5)])
    assert written("srt", SEGMENT, other) == (
        "1\n00:00:00,000 --> 00:00:00,300\nHi.\n\n"
        "2\n00:00:00,300 --> 00:00:01,300\nSo then\n\n"
        "3\n00:00:03,000 --> 00:00:04,000\non\n\n"
        '4\n01:00:00,250 --> 01:00:01,000\nsay "é"\n\n'
    )


def test_subtitles_keep_all_words_within_two_lines():
    for word, separator in [("seven", " "), ("七", "")]:
        cues = written("srt", entry([(word, i / 20, (i + 1) / 20) for i in range(200)], separator)).split("\n\n")[:-1]
        texts = [cue.split("\n")[2:] for cue in cues]
        assert max(map(len, texts)) == 2 and max(len(line) for text in texts for line in text) <= 42
        assert separator.join(line for text in texts for line in text) == separator.join([word] * 200)


def test_subtitles_hold_no_markup():
    text = written("srt", entry([(word, 0, 1) for word in ["<i>", "{\\an8}", "-->", "<unk>"]])).split("\n")[2]
    assert text.replace("\N{WORD JOINER}", "|") == "<|i> {|\\an8} --|> <unk>"


def test_textgrid():
    lines = [line.strip() for line in written("textgrid", SEGMENT).splitlines()]
    assert lines[:2] == ['File type = "ooTextFile"', 'Object class = "TextGrid"'] and "intervals: size = 4" in lines
    values = [line.partition(" = ")[2] for line in lines[lines.index("intervals [1]:") :] if " = " in line]
    assert values == [
        *("0.0", "3600.25", '""'),
        *("3600.25", "3600.5", '"say"'),
        *("3600.5", "3601.0", '"""é"""'),
        *("3601.0", "3602.0", '""'),
    ]
    both = written("textgrid", entry([("a", 0, 1)], speaker="x"), entry([("b", 0, 1)], speaker="y"))
    assert 'name = "x - words"' in both and 'name = "y - words"' in both
