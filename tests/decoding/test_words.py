"""Searches with lexicons, n-gram models and boosts, against the sum over all paths that give each word sequence."""

import collections
import gzip
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from ctc_paths import label_sequences
from path_sums import log_softmax

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.datasets.vocabulary import CharacterTargets, Utf8ByteTargets, Vocabulary
from returnn_tf.decoding import ctc
from returnn_tf.decoding.boosts import read_boosts
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.decoding.lexicon import read_lexicon
from returnn_tf.decoding.words import WordOptions
from returnn_tf.layers.search.ngram_models import ArpaModel

ARPA = Path(__file__).parents[1] / "layers/words.arpa"  # a trigram of "b" and "ab"
LM_SCALE, WORD_SCORE = 0.7, -0.4
BOOSTS = {"ab b": 1.5, "b b b": 2.5, "b": -0.3}


def labelled(*labels, kind=Vocabulary):
    return kind(labels=labels, unknown_label=None)


LETTERS, PHONEMES = labelled(" ", "a", "b", kind=CharacterTargets), labelled("AH", "BE", "SIL")
SPELLERS = {
    "letters": LETTERS,
    "SentencePiece": labelled("▁a", "▁", "b"),
    "BPE": labelled("a@@", "b", "ab"),
    "words": labelled("ab", "b", "a"),
}


@pytest.fixture(params=[False, True], ids=["", "n-gram"])
def lm(request):
    return request.param and pytest.importorskip("kenlm") and ARPA


def frames(count, classes=4, seed=0):
    return log_softmax(1.5 * np.random.default_rng(seed).normal(size=(count, classes))).astype("float32")


def options(lexicon=False, lm=False, boost=False):
    return WordOptions(lexicon, lm, LM_SCALE, WORD_SCORE, boost)


def searched(log_probs, vocabulary, options, beam_size=1000):
    words = options.words(vocabulary, log_probs.shape[1], -1)
    rules = {"blank_index": -1, "beam_size": beam_size, "beam_threshold": None, "label_loop": True}
    found = ctc.decode(log_probs[:, None], [len(log_probs)], words=words, **rules)
    text_of = (words.dim.vocab if words.dim else vocabulary).get_seq_words
    rows = zip(*(each.numpy()[0] for each in found[:3]), strict=True)
    n_best = [(tuple(text_of(ids[:length]).split()), score) for ids, length, score in rows if score > -1e29]
    assert len(dict(n_best)) == len(n_best)
    return dict(n_best)


def with_word_scores(acoustic, lm, boosts, unknown=lambda word: 0):
    """`acoustic` has pairs of words and a log probability. `unknown` is added to the n-gram's score of a word."""
    totals, model = collections.defaultdict(lambda: -np.inf), lm and ArpaModel(lm)
    for words, log_prob in acoustic:
        totals[words] = np.logaddexp(totals[words], log_prob)
    for words in totals:
        totals[words] += WORD_SCORE * len(words)
        for phrase, boost in (boosts or {}).items():
            totals[words] += boost * sum(" ".join(words[i:j]) == phrase for i, j in spans(len(words)))
        state = lm and model.start
        for word in [*words, "</s>"] if lm else ():
            score, state = model.advance(state, word)
            totals[words] += LM_SCALE * (score + (0 if word in ("b", "ab", "</s>") else unknown(word)))
    return totals


def spans(size):
    return itertools.combinations(range(size + 1), 2)


def assert_same(found, wanted):
    assert found == pytest.approx(dict(wanted), abs=1e-4)
    assert list(found.values()) == sorted(found.values(), reverse=True)


@pytest.mark.parametrize("name", SPELLERS)
@pytest.mark.parametrize("lexicon", [False, ["b", "AB", "a"]], ids=["any words", "word list"])
def test_labels_that_spell(name, lexicon, lm):
    log_probs, vocabulary = frames(5, seed=len(name)), SPELLERS[name]
    spelt = [(tuple(vocabulary.get_seq_words(x).split()), p) for x, p in label_sequences(log_probs, 3).items()]
    if lexicon:
        wanted = with_word_scores([each for each in spelt if {*each[0]} <= {"a", "b", "ab"}], lm, BOOSTS)
    else:
        wanted = with_word_scores(spelt, lm, BOOSTS, unknown=lambda word: -3.5 * len(word))
    assert_same(searched(log_probs, vocabulary, options(lexicon, lm, BOOSTS)), wanted)


PRONUNCIATIONS = [("ab", 0.75, (0, 1)), ("ab", 0.25, (0,)), ("b", 1, (1,)), ("bee", 1, (1,)), ("baa", 0.5, (1, 0, 0))]


def readings(labels, entries):
    """Each way to cut `labels` into pronunciations: its words, and its log probability."""
    if not labels:
        yield (), 0.0
    for word, prob, units in entries:
        if labels[: len(units)] == units:
            for words, log_prob in readings(labels[len(units) :], entries):
                yield (word, *words) if word else words, log_prob + math.log(prob)


@pytest.mark.parametrize("third", ["SIL", "|"])
def test_pronunciations(third, lm):
    """Of homophones, and of words within others. With a label between words, it is needed; silence is not."""
    log_probs, vocabulary = frames(5), labelled("AH", "BE", third)
    lines = [f"{word} {prob} {vocabulary.get_seq_labels(units)}" for word, prob, units in PRONUNCIATIONS]
    end = (2,) if third == "|" else ()
    entries = [(word, prob, units + end) for word, prob, units in PRONUNCIATIONS] + [(None, 1, (2,))]
    sequences = label_sequences(log_probs, 3).items()
    read = [(words, p + own) for labels, p in sequences for words, own in readings(labels + end, entries)]
    wanted = with_word_scores(read, lm, BOOSTS, unknown=lambda word: -math.log(2))
    assert_same(searched(log_probs, vocabulary, options([*lines, "<sil> 1 SIL"], lm, BOOSTS)), wanted)


def said(vocabulary, labels, sureness=4.0):
    """Frames that favour each of `labels`, with a blank after it."""
    path = [each for label in labels for each in (vocabulary.ids[label], -1)]
    return log_softmax(sureness * np.eye(vocabulary.num_labels + 1, dtype="float32")[path])


def decoder(vocabulary, *given, beam_size=8, **more):
    return CtcDecoder(vocabulary, vocabulary.num_labels + 1, -1, beam_size=beam_size, options=options(*given, **more))


def text(vocabulary, labels, *given, **more):
    [found] = decoder(vocabulary, *given, **more).decode([said(vocabulary, labels)])
    return " ".join(word for word, _, _ in found.words) if found.words else vocabulary.get_seq_words(found.labels)


def test_a_boosted_phrase_survives_a_narrow_beam():
    assert text(LETTERS, "aaa aab", beam_size=2) == "aaa aab"
    assert text(LETTERS, "aaa aab", beam_size=2, boost={"BAA AAB": 15}) == "baa aab"
    assert text(LETTERS, "aaa aab", beam_size=2, boost={"bbbbbb aab": 12}) == "aaa aab"
    assert text(LETTERS, "aab", ["ab"]) == "ab"
    assert text(LETTERS, "aab", ["ab"], boost=["aab"]) == "aab"


def test_characters_without_spaces_and_bytes():
    characters, coded = labelled(*"北京背景", kind=CharacterTargets), Utf8ByteTargets()
    assert text(characters, "背京", boost=["北京"]) == "北京"
    assert text(characters, "背景北京", ["北京", "背景"]) == "背景 北京"
    assert text(coded, "für fir".encode().decode("latin-1"), ["für", "fir"]) == "für fir"


def test_a_lexicon_that_only_spells_is_a_word_list():
    assert decoder(LETTERS, ["ab a b |", "b b |"]).decode([said(LETTERS, "ab b")])[0][::2] == ([1, 2, 0, 2], None)
    assert text(LETTERS, "ab b", ["1 a b |", "2 b |"]) == "1 2"


def test_the_labels_of_each_word():
    search = decoder(PHONEMES, ["ab AH BE", "aaa AH AH AH", "!SIL SIL"])
    [found] = search.decode([said(PHONEMES, ["SIL", "AH", "BE", "SIL", "AH", "AH", "AH"])])
    assert (found.labels, found.words) == ([2, 0, 1, 2, 0, 0, 0], [("ab", 1, 3), ("aaa", 4, 7)])
    assert search.pronounce(["AAA", "ab"]) == ([0, 0, 0, 0, 1], 0, [("AAA", 0, 3), ("ab", 3, 5)])


def test_a_word_that_the_end_cuts_off_is_dropped():
    certain = np.where(np.eye(4)[[1, 0]], 0, -np.inf)
    assert searched(certain.astype("float32"), PHONEMES, options(["b BE", "ab AH BE"])).keys() == {("b",)}


@pytest.mark.parametrize("kind", ["greedy", "beam", "stock ops", "word list", "pronunciations"])
def test_pieces_give_the_result_of_the_whole(kind, monkeypatch):
    lexicon = {"word list": ["ab", "b", "aab"], "pronunciations": ["x a b", "y b", "z b"]}.get(kind)
    given = options(lexicon) if lexicon else WordOptions()
    log_probs, size = log_softmax(3 * frames(60)), 1 if kind == "greedy" else 3
    rules = {"blank_index": -1, "beam_size": size, "beam_threshold": 4.0, "label_loop": True}
    whole = ctc.decode(log_probs[:, None], [60], words=given.words(LETTERS, 4, -1), **rules)
    labels, lengths = (whole.labels or whole)[:2]
    if kind == "stock ops":
        monkeypatch.setattr(native_ops, "is_set_up", lambda: False)
    search, settled = CtcDecoder(LETTERS, 4, options=given, **rules).start(), [[]]
    for piece in np.split(log_probs, [20, 40] if kind == "stock ops" else [0, 1, 7, 7, 30]):
        search.feed(piece).best()
        settled.append(search.settled().labels)
    best = search.best()
    assert best.labels == labels[0, 0, : lengths[0, 0]].numpy().tolist()
    assert best.score == pytest.approx(whole.scores[0, 0].numpy(), abs=1e-4)
    assert all(later[: len(early)] == early for early, later in itertools.pairwise([*settled, best.labels]))
    assert settled[-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: ("made by hand\n" + text.replace("\t", " ")).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("<s>", "!ENTER").replace("</s>", "!EXIT").replace("<unk>", "!!UNK").encode(),
        lambda text: text.replace("\tab", "\tAB").replace(" ab", " AB").encode(),
    ],
    ids=["gzip", "windows", "htk", "capitals"],
)
def test_dialects_of_arpa(change, tmp_path):
    pytest.importorskip("kenlm")
    (tmp_path / "lm").write_bytes(change(ARPA.read_text()))
    assert searched(frames(4), LETTERS, options(lm=tmp_path / "lm")) == searched(frames(4), LETTERS, options(lm=ARPA))


def test_kenlm_binary_and_broken_models(tmp_path):
    """words.kenlm is words.arpa after KenLM's `build_binary trie`."""
    pytest.importorskip("kenlm")
    binary = Path(__file__).with_name("words.kenlm")
    assert_same(searched(frames(4), LETTERS, options(lm=binary)), searched(frames(4), LETTERS, options(lm=ARPA)))
    for content, message in [
        (binary.read_bytes()[:150], "KenLM cannot read it"),
        (ARPA.read_bytes()[:-6], r"lacks the line \\end"),
        (ARPA.read_bytes().replace(b"-0.35", b"x"), "line 15"),
        (ARPA.read_bytes().replace(b"b", b"q"), "can find none of its words, such as 'q'"),
    ]:
        (path := tmp_path / f"{len(content)}.lm").write_bytes(content)
        with pytest.raises(UserError, match=message):
            searched(frames(1), LETTERS, options(lm=path))


BLISS = """<?xml version="1.0"?><lexicon><phoneme-inventory><phoneme><symbol>AH</symbol></phoneme>
<phoneme><symbol>BE</symbol></phoneme></phoneme-inventory>
<lemma><orth>ab</orth><phon>AH BE</phon><phon>AH</phon></lemma></lexicon>"""


@pytest.mark.parametrize(
    "content",
    [
        "ab AH BE\nab AH\n",
        "\ufeffab\tAH BE \r\n\r\nab\tAH",
        ";;; CMUdict\nab  AH BE\nab(2)  AH # short\n",
        "<unk> 1.0 SPN\nab 1.0 AH BE #1\nab 1.0 AH\n",
        BLISS,
    ],
    ids=["plain", "windows", "cmudict", "kaldi", "bliss"],
)
def test_formats_of_lexicons(content, tmp_path):
    (tmp_path / "lexicon").write_bytes(content.encode())
    entries = read_lexicon(tmp_path / "lexicon", PHONEMES.ids)
    assert [entry[:3] for entry in entries] == [("ab", ["AH", "BE"], 0), ("ab", ["AH"], 0)]


def test_word_lists_and_boosts_in_files(tmp_path):
    (path := tmp_path / "file").write_text("<eps> 0\nab 1\nb 2\n#0 3\n<s> 4\n")
    assert [entry[:2] for entry in read_lexicon(path, LETTERS.ids)] == [("ab", ()), ("b", ())]
    path.write_text("new  york\r\n\nroute 66\t-2.5\n")
    assert read_boosts(path) == ((("new", "york"), 10), (("route", "66"), -2.5))


@pytest.mark.parametrize(
    ("vocabulary", "given", "message"),
    [
        (LETTERS, options([]), "has no words"),
        (LETTERS, options(["ab", "abc"]), r"(?s)line 2.*cannot spell 'abc'"),
        (LETTERS, options("missing.txt"), "'missing.txt' does not exist"),
        (LETTERS, options(7), "must be a file or a list"),
        (LETTERS, options(boost={"ab": math.inf}), "finite number"),
        (LETTERS, options(boost=["c"]), "cannot spell 'c'"),
        (LETTERS, WordOptions(["ab"], False, -1, 0), "'lm_scale' must be a number from 0"),
        (PHONEMES, options(["ab AH BEE"]), r"(?s)no label 'BEE', which 'ab' needs.*'BE'"),
        (PHONEMES, options(["ab AH", "b"]), r"(?s)line 2.*'b' has no units"),
        (PHONEMES, options(["ab AH"], boost=["abb"]), "no pronunciation of 'abb'"),
        (labelled("a"), options(["a"]), "has 1 labels, but there are 4 classes"),
        (None, options(["ab"]), "needs the vocabulary"),
    ],
)
def test_mistakes(vocabulary, given, message):
    with pytest.raises(UserError, match=message):
        given.words(vocabulary, 4, -1)
