import gzip
import os
import resource

import numpy as np
import pytest
from audio_files import RAW, WORDS, encoded, librispeech_files, ogg_zip_files, signal, write_files, write_zip

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset

LIBRISPEECH = {"train-clean-100": [19, 103], "train-other-500": [20], "dev-clean": [7]}
CURRICULUM = {
    (1, 1): {"max_mean_len": 5, "use_new_filter": True, "subdirs": ["train-clean-100"]},
    (2, 2): {"max_mean_len": 5},
}


def epoch(dataset, number=1, **order):
    dataset.init_seq_order(number, **order)
    return {seq.seq_tag: seq.features for seq in dataset.sequences()}


def files_dataset(path, **options):
    return init_dataset({"class": "AudioFileDataset", "path": path, "audio": RAW, "targets": WORDS, **options})


def zip_dataset(path, **options):
    return init_dataset({"class": "OggZipDataset", "path": path, "audio": RAW, "targets": WORDS, **options})


@pytest.fixture
def corpus_zip(tmp_path):
    return write_zip(tmp_path / "corpus.zip", ogg_zip_files())


@pytest.fixture
def librispeech(tmp_path):
    for part, speakers in LIBRISPEECH.items():
        write_files(tmp_path, librispeech_files(part, speakers))
    spec = {"class": "LibriSpeechCorpus", "path": tmp_path, "prefix": "train", "audio": RAW}
    return lambda **options: init_dataset(spec | {"orth_post_process": "lowercase"} | options)


# Plain files


@pytest.mark.parametrize("listing", ["x y.wav\ta b\nsub/z.FLAC\t\n", "\ufeffx y.wav \t a b\t\r\n\r\nsub/z.FLAC\t"])
def test_a_list_of_files(tmp_path, listing):
    write_files(tmp_path, {"x y.wav": encoded(signal()), "sub/z.FLAC": encoded(signal(500), "FLAC"), "l.tsv": listing})
    sequences = epoch(files_dataset(tmp_path / "l.tsv", seq_ordering="sorted"))
    assert [(tag, data["classes"].tolist()) for tag, data in sequences.items()] == [
        ("sub/z.FLAC", []),
        ("x y.wav", [1, 2]),
    ]
    np.testing.assert_array_equal(sequences["x y.wav"]["data"][:, 0], signal())
    assert (bytes(sequences["x y.wav"]["orth"]), sequences["x y.wav"]["raw"].item()) == (b"a b", "a b")


def test_a_list_from_a_spreadsheet(tmp_path):
    write_files(tmp_path, {"l.tsv": '"x.wav"\t"say ""a"""\ny.wav\t"a" or "b"\n'})
    sequences = epoch(files_dataset(tmp_path / "l.tsv", audio=None, targets=None))
    assert {tag: data["raw"].item() for tag, data in sequences.items()} == {"x.wav": 'say "a"', "y.wav": '"a" or "b"'}


def test_a_list_finds_names_as_macos_or_windows_changed_them(tmp_path):
    write_files(tmp_path, {"e\u0301.WAV": encoded(signal()), "l.tsv": "\xe9.wav\ta"})
    assert list(epoch(files_dataset(tmp_path / "l.tsv"))) == ["\xe9.wav"]


def test_a_folder_of_files(tmp_path):
    write_files(
        tmp_path, {"s/x.1.WAV": encoded(signal()), "s/x.1.TXT": "c\r\na\r\n", "s/._x.wav": "junk", "README": ""}
    )
    assert {tag: data["classes"].tolist() for tag, data in epoch(files_dataset(tmp_path)).items()} == {
        "s/x.1.WAV": [3, 1]
    }
    (tmp_path / "s/x.1.TXT").unlink()
    assert list(epoch(files_dataset(tmp_path, targets=None))) == ["s/x.1.WAV"]
    with pytest.raises(UserError, match=r"no transcript 'x\.1\.txt'"):
        epoch(files_dataset(tmp_path))


def test_only_line_ends_end_a_line_and_only_plain_spaces_a_word(tmp_path):
    text = "\xa0a\x85b\u2028c\xa0"
    files = {"l.tsv": f"x.wav\t{text}\ry.wav\t'", "x.txt": f"{text}\r\nd", "x.wav": ""}
    write_files(tmp_path, files | {"c/p/1/2/1-2.trans.txt": f"1-2-0000 {text}\r".encode("utf-16")})
    specs = [
        {"class": "AudioFileDataset", "path": tmp_path / "l.tsv"},
        {"class": "AudioFileDataset", "path": tmp_path},
        {"class": "LibriSpeechCorpus", "path": tmp_path / "c", "prefix": "p"},
    ]
    found = [[data["raw"].item() for data in epoch(init_dataset(spec | {"audio": None})).values()] for spec in specs]
    assert found == [[text, "'"], [f"{text} d"], [text]]


def test_a_folder_yields_each_clip_once_through_links_and_nothing_hidden(tmp_path):
    shown = ["train/z/0.wav", "train/1.M4A", "disk/more/2.sph", "disk/3.wav"]
    hidden = ["train/.trash/4.wav", "train/__MACOSX/z/5.wav", "train/z/._0.wav", "dev/6.wav", "train/x.wav/.keep"]
    write_files(tmp_path, dict.fromkeys(shown + hidden, ""))
    links = {"a": "z", "more": "../disk/more", "3.wav": "../disk/3.wav", "z/self": ".", "z/top": "..", "up": ".."}
    for name, target in (links | {"more/back": "../../train", "more/out": ".."}).items():
        (tmp_path / "train" / name).symlink_to(target)
    dataset = files_dataset(tmp_path / "train", audio=None, targets=None)
    assert list(epoch(dataset)) == ["1.M4A", "3.wav", "more/2.sph", "z/0.wav"]
    (tmp_path / "train/gone").symlink_to("../unmounted")
    with pytest.raises(UserError, match=r"gone':\n.*'../unmounted', which does not exist"):
        epoch(files_dataset(tmp_path / "train", audio=None, targets=None))


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("x.wav\ta\nx.wav a", r"l\.tsv', line 2:\n.*one tab"),
        ("x.wav\t1.5\ta", "one tab"),
        ("file\ttext\nx.wav\ta", r"line 1:\n.*\n.*no header"),
        ("\n", "no audio files"),
        ("y.wav\ta", r"sequence 'y\.wav'.*\n.*does not exist"),
        ("l.tsv\ta", r"sequence 'l\.tsv', file .*l\.tsv':\n.*not a whole audio file"),
        ("x.wav\ta d", r"sequence 'x\.wav', file .*\n.*unknown label 'd'"),
    ],
)
@pytest.mark.parametrize("ordering", ["default", "sorted"])
def test_a_bad_list_is_explained(tmp_path, listing, message, ordering):
    write_files(tmp_path, {"x.wav": encoded(signal()), "l.tsv": listing})
    with pytest.raises(UserError, match=message):
        epoch(files_dataset(tmp_path / "l.tsv", seq_ordering=ordering))


# What all corpora share


def test_speeds_change_with_the_epoch_but_not_with_the_order_or_the_cache(corpus_zip):
    def lengths(dataset, number):
        return {tag: len(data["data"]) for tag, data in epoch(dataset, number).items()}

    normal, plain = lengths(zip_dataset(corpus_zip), 1), zip_dataset(corpus_zip, speeds=[0.5, 1, 2])
    cached = zip_dataset(corpus_zip, speeds=[0.5, 1, 2], seq_ordering="random", cache_byte_size=50000)
    assert {normal[tag] / length for tag, length in lengths(plain, 1).items()} == {0.5, 1, 2}
    assert lengths(cached, 1) == lengths(plain, 1) != lengths(plain, 2) == lengths(cached, 2)


def test_the_cache_spares_the_files_and_is_safe_from_callers(tmp_path):
    write_files(tmp_path, {"x.wav": encoded(signal())})
    dataset = files_dataset(tmp_path, targets=None, cache_byte_size=1e6)
    epoch(dataset)["x.wav"]["data"][:] = 0
    (tmp_path / "x.wav").unlink()
    np.testing.assert_array_equal(epoch(dataset, 2)["x.wav"]["data"][:, 0], signal())


def test_random_changes_repeat_with_the_epoch(corpus_zip):
    noisy = RAW | {"pre_process": lambda audio, sample_rate, random_state: audio + random_state.rand()}
    dataset = zip_dataset(corpus_zip, audio=noisy)
    for number in (2, 1, 2):
        added = epoch(dataset, number)["corpus-1"]["data"][0, 0] - signal(seed=1)[0]
        assert added == pytest.approx(np.random.RandomState(number).rand(2)[1], abs=1e-6)


def test_workers_read_one_zip_at_once(corpus_zip):
    spec = {"class": "OggZipDataset", "path": corpus_zip, "audio": RAW, "targets": WORDS, "speeds": [0.9, 1.1]}
    workers = init_dataset({"class": "MultiProcDataset", "dataset": spec, "num_workers": 2, "buffer_size": 2})
    np.testing.assert_equal(epoch(workers, 2), epoch(init_dataset(spec), 2))
    workers.finish_epoch(free_resources=True)


def test_any_order_of_access_and_freed_resources(corpus_zip):
    dataset, open_files = zip_dataset(corpus_zip), len(os.listdir("/dev/fd"))
    dataset.init_seq_order(1, seq_list=["corpus-7", "corpus-2", "corpus-4"])
    for position, index in [(2, 4), (0, 7), (1, 2), (1, 2)]:
        np.testing.assert_array_equal(dataset.get_data(position, "data")[:99, 0], signal(99, index))
    dataset.finish_epoch(free_resources=True)
    assert len(os.listdir("/dev/fd")) <= open_files
    with pytest.raises(NotImplementedError):
        dataset.get_total_num_seqs(fast=True)
    assert len(epoch(dataset, 2)) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio": {"feature": "raw"}}, "option 'audio':\n.*unknown option 'feature'"),
        ({"audio": {"random_permute": True}, "cache_byte_size": 1e6}, "would freeze"),
        ({"speeds": [90, 100]}, "factors from 0.25 to 4"),
        ({"fixed_random_subset": 2.5}, "share below 1 or a whole number"),
        ({"fixed_random_subset": 0.01}, "leaves none of its 10"),
        ({"epoch_wise_filter": {(5, 1): {}}}, "first and the last epoch"),
        ({"epoch_wise_filter": {(9, None): {"subdirs": []}}}, "unknown option 'subdirs'"),
        ({"content_name": "other"}, "member 'other.txt':\n.*no such member.*\n.*'corpus.txt'"),
    ],
)
def test_bad_options_are_named(corpus_zip, options, message):
    with pytest.raises(UserError, match=message):
        epoch(zip_dataset(corpus_zip, **options))


# OggZipDataset. The orders here and for LibriSpeech were recorded from RETURNN 1.20261022.


@pytest.mark.parametrize(
    ("options", "orders"),
    [
        ({"seq_ordering": "laplace:2", "partition_epoch": 2}, ["06924", "71853", "05147"]),
        ({"seq_ordering": "sorted", "fixed_random_subset": 0.6}, ["025817"] * 2),
        (
            {
                "seq_ordering": "random",
                "epoch_wise_filter": {(1, 1): {"max_mean_len": 22}, (2, 2): {"max_mean_len": 24.2}},
            },
            ["603", "502369", "5412967038"],
        ),
    ],
)
def test_zip_orders_are_returnns(corpus_zip, options, orders):
    dataset = zip_dataset(corpus_zip, **options)
    assert ["".join(tag[-1] for tag in epoch(dataset, number + 1)) for number in range(len(orders))] == orders


def test_zips_folders_outer_lists_and_segment_files_combine(tmp_path, corpus_zip):
    write_files(tmp_path, ogg_zip_files("loose", 2) | {"segments": "\ufeffloose-1\r\n3.wav"})
    (tmp_path / "corpus.txt.gz").write_bytes(gzip.compress(b"[{'text': 'C', 'duration': 1, 'file': '3.wav'}]"))
    paths = [corpus_zip, tmp_path / "loose", tmp_path / "corpus.txt.gz"]
    sequences = epoch(zip_dataset(paths, segment_file=tmp_path / "segments", targets_post_process="lowercase"))
    assert {tag: (data["classes"].tolist(), data["raw"].item()) for tag, data in sequences.items()} == {
        "3.wav": ([3], "C"),
        "loose-1": ([2, 3, 1, 2], "b c a b"),
    }
    np.testing.assert_array_equal(sequences["3.wav"]["data"][:, 0], signal(1760, 3))


def test_a_renamed_zip_without_a_prefix(tmp_path):
    files = {"old.txt": "[{'text': 'a', 'duration': 1.0, 'file': 'x.ogg'}]", "x.ogg": encoded(signal(), "OGG")}
    (tmp_path / "link.zip").symlink_to(write_zip(tmp_path / "old.zip", files))
    for options in ({"content_name": "old"}, {"resolve_symlink_for_name": True}):
        dataset = zip_dataset(tmp_path / "link.zip", zip_audio_files_have_name_as_prefix=False, **options)
        assert np.corrcoef(epoch(dataset)["x.ogg"]["data"][:, 0], signal())[0, 1] > 0.95


@pytest.mark.parametrize("text", ["None, ]", 'it\'s "so"', "ü\\n\t\x00\U0001f600", ""])
@pytest.mark.parametrize("form", ["[{!r},\n]", "\ufeff[\r\n{!a}]", "# made by hand\n[{!r}]"])
def test_texts_survive_every_form_of_the_list(tmp_path, text, form):
    listing = form.format({"text": text, "duration": 1e-05, "speaker_name": None, "seq_name": "x"})
    dataset = zip_dataset(write_zip(tmp_path / "c.zip", {"c.txt": listing}), audio=None, targets=None)
    assert dataset.get_data_keys() == ["orth", "raw"]
    assert epoch(dataset)["x"]["raw"].item() == text


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("[__import__('os').getcwd()]", "line 1:\n.*expected plain data"),
        ("[{'text': 'a', 'duration': 1.0, 'file': 'x'}, {'text'", "not a Python literal"),
        ("[" * 100000, "nested"),
        ("[]", "a dict for each sequence"),
        ("[{'text': 'a', 'duration': nan, 'file': 'x'}]", "entry 1:\n.*'duration' in seconds"),
        ("[{'text': 'a', 'duration': 1.0, 'seq_name': 'x'}]", "entry 1:\n.*and 'file', found"),
        ("[{'text': 'a', 'duration': 1.0, 'file': 'x'}]", r"sequence 'x', file .*c\.zip', member 'c/x':\n.*no such"),
        (b"\xe4", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_zip_list_is_explained_and_never_run(tmp_path, listing, message):
    with pytest.raises(UserError, match=message):
        epoch(zip_dataset(write_zip(tmp_path / "c.zip", {"c.txt": listing})))


def test_more_zip_files_than_descriptors(tmp_path):
    paths = [write_zip(tmp_path / f"{number}.zip", ogg_zip_files(str(number), 1)) for number in range(150)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        assert len(epoch(zip_dataset(paths))) == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_extensions_in_capitals(tmp_path):
    def shouted(files):
        return {os.path.splitext(name)[0] + os.path.splitext(name)[1].upper(): files[name] for name in files}

    assert len(epoch(zip_dataset(write_zip(tmp_path / "corpus.ZIP", shouted(ogg_zip_files()))))) == 10
    part = shouted(librispeech_files("dev", [7]) | {"dev/.old/5/7-5.trans.txt": "7-5-0000 A"})
    write_zip(write_files(tmp_path, part) / "dev.ZIP", {f"LibriSpeech/{name}": part[name] for name in part})
    for use_zip in (False, True):
        spec = {"class": "LibriSpeechCorpus", "path": tmp_path, "prefix": "dev", "audio": RAW, "use_zip": use_zip}
        dataset = init_dataset(spec)
        assert (len(epoch(dataset)), dataset.num_seqs) == (4, 4)


def test_a_cut_or_damaged_zip_is_named(tmp_path, corpus_zip):
    content = (tmp_path / "corpus.zip").read_bytes()
    (tmp_path / "corpus.zip").write_bytes(content[:-200])
    with pytest.raises(UserError, match=r"corpus\.zip':\n.*cut off"):
        epoch(zip_dataset(corpus_zip))
    (tmp_path / "corpus.zip").write_bytes(content[:5000] + b"oops" + content[5004:])
    with pytest.raises(UserError, match=r"sequence 'corpus-1', file .*corpus\.zip', member 'corpus/1\.wav':\n.*CRC"):
        epoch(zip_dataset(corpus_zip))


# LibriSpeechCorpus


@pytest.mark.parametrize(
    ("options", "orders"),
    [
        (
            {"seq_ordering": "laplace:2", "partition_epoch": 2},
            ["19.2 20.2 103.0 103.2 19.1 19.3", "20.3 20.1 20.0 19.0 103.3 103.1"],
        ),
        ({"fixed_random_subset": 5}, ["20.2 20.1 19.0 20.0 103.1"]),
        (
            {"seq_ordering": "random", "epoch_wise_filter": CURRICULUM},
            ["19.2 103.0 103.2 19.0 103.3 103.1", "103.1 19.0 103.3 19.2 20.0 20.2 103.0"],
        ),
    ],
)
def test_librispeech_orders_are_returnns(librispeech, options, orders):
    dataset = librispeech(seq_tag_format="%(speaker)i.%(seq)i", **options)
    assert [" ".join(epoch(dataset, number + 1)) for number in range(len(orders))] == orders


def test_librispeech_in_folders_and_in_zips(tmp_path, librispeech):
    files = librispeech_files("dev-clean", [7], ".flac.ogg")
    write_zip(tmp_path / "dev-clean.zip", {f"LibriSpeech/{name}": content for name, content in files.items()})
    plain = epoch(librispeech(prefix="dev", targets=WORDS))["dev-clean-7-5-0001"]
    np.testing.assert_array_equal(plain["data"][:, 0], signal(880, 7))
    assert (list(plain), plain["classes"].tolist()) == (["data", "classes", "raw"], [1, 2, 3, 1])
    options = {"use_zip": True, "use_ogg": True, "use_cache_manager": True, "chars": {"labels": list("@ abc")}}
    zipped = epoch(librispeech(prefix="dev", **options))["dev-clean-7-5-0001"]
    assert (zipped["data"].shape, zipped["classes"].tolist()) == ((880, 1), [2, 1, 3, 1, 4, 1, 2])


def test_librispeech_with_bpe(tmp_path, librispeech):
    write_files(tmp_path, {"codes": "#version: 0.2\na b\n", "vocab": "{'</s>': 0, 'UNK': 1, 'a': 2, 'b': 3}"})
    bpe = {"bpe_file": tmp_path / "codes", "vocab_file": tmp_path / "vocab", "seq_postfix": [0]}
    assert epoch(librispeech(targets="bpe", bpe=bpe))["train-clean-100-19-5-0000"]["classes"].tolist() == [2, 3, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "test"}, "no folder that starts with 'test'"),
        ({"targets": "bpe"}, "one vocabulary"),
        ({"targets": WORDS, "chars": {}}, "one vocabulary"),
        ({"seq_tag_format": "%(book)s"}, "cannot fill in"),
        ({"epoch_wise_filter": {(1, -1): {"subdirs": ["train"]}}}, "leave no sequence"),
        ({"prefix": "dev"}, r"7-5\.trans\.txt', line 2:\n.*SPEAKER-CHAPTER-NUMBER"),
    ],
)
def test_librispeech_mistakes_are_named(tmp_path, librispeech, options, message):
    write_files(tmp_path, {"dev-clean/7/5/7-5.trans.txt": "7-5-0000 A\n7-5 B\n"})
    with pytest.raises(UserError, match=message):
        epoch(librispeech(**options))
