import io
import sys
import types

import av
import numpy as np
import pytest
import soundfile
from audio_files import RATE, RAW, encoded, encoded_by_ffmpeg, signal, write_files

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.audio import decoding, graph_decoding, samples
from returnn_tf.datasets.audio.decoding import decode, read_header

LENGTH = 24000
SOUND = signal(LENGTH)
FLAC_SAMPLE_COUNT = 23
ID3V1_TAG = b"TAG" + b"x" * 125
WAV, MP3 = encoded(SOUND), encoded(SOUND, "MP3", "MPEG_LAYER_III")
LOSSLESS = {
    **{kind: encoded(SOUND, kind) for kind in ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC"]},
    "RIFX": encoded(SOUND, endian="BIG"),
    "WAV with many chunks": WAV[:36] + b"note\2\0\0\0xx" * 300 + WAV[36:],
    "FLAC from a pipe": encoded_by_ffmpeg(SOUND, "flac", "flac", piped=True),
    "FLAC in Ogg": encoded_by_ffmpeg(SOUND, "ogg", "flac"),
    "ALAC": encoded_by_ffmpeg(SOUND, "ipod", "alac"),
}
WITHOUT_LENGTH = {
    "WAV": encoded_by_ffmpeg(SOUND, "wav", "pcm_s16le", piped=True),
    "WAV of sox": WAV[:40] + (0x7FFFF000).to_bytes(4, "little") + WAV[44:],
    "WAV that states 0": WAV[:40] + bytes(4) + WAV[44:],
    "RF64": encoded_by_ffmpeg(SOUND, "wav", "pcm_s16le", piped=True, rf64="always"),
    "AIFF": encoded_by_ffmpeg(SOUND, "aiff", "pcm_s16be", piped=True),
    "CAF": encoded_by_ffmpeg(SOUND, "caf", "pcm_s16be", piped=True),
    "W64": encoded_by_ffmpeg(SOUND, "w64", "pcm_s16le", piped=True),
    "AU": encoded_by_ffmpeg(SOUND, "au", "pcm_s16be", piped=True),
}
LOSSY = {
    "Vorbis": encoded(SOUND, "OGG"),
    "Opus": encoded(SOUND, "OGG", "OPUS"),
    "MP3": MP3,
    "MP3 from a pipe": encoded_by_ffmpeg(SOUND, "mp3", "libmp3lame", piped=True),
    "MP3 in WAV": encoded_by_ffmpeg(SOUND, "wav", "libmp3lame"),
    "AAC": encoded_by_ffmpeg(SOUND, "adts", "aac"),
    "M4A": encoded_by_ffmpeg(SOUND, "ipod", "aac"),
    "MP3 in Matroska": encoded_by_ffmpeg(SOUND, "matroska", "libmp3lame"),
    "WebM": encoded_by_ffmpeg(SOUND, "webm", "libopus"),
}


def refused(content):
    with pytest.raises(UserError, match=r"cut off|not a whole audio file|no samples"):
        decode(content)


def similarity(found, expected):
    """The best correlation, whatever delay the codec adds."""
    shifted = np.pad(found, (0, max(len(expected) + 2500 - len(found), 0)))[: len(expected) + 2500]
    return np.correlate(shifted, expected).max() / (expected @ expected)


@pytest.mark.parametrize("content", [*LOSSLESS.values(), *WITHOUT_LENGTH.values()], ids=[*LOSSLESS, *WITHOUT_LENGTH])
def test_lossless_files_give_their_samples(content):
    found, rate = decode(content)
    assert (rate, found.dtype) == (RATE, np.float32)
    np.testing.assert_array_equal(found, SOUND)


@pytest.mark.parametrize("kind", LOSSY)
def test_lossy_files_are_read_to_their_end(kind):
    found = decode(LOSSY[kind], RATE).samples
    assert LENGTH <= len(found) < LENGTH + 2500
    assert similarity(found[-4000 - (len(found) - LENGTH) :], SOUND[-4000:]) > 0.7
    assert read_header(io.BytesIO(LOSSY[kind])).seconds == pytest.approx(LENGTH / RATE, abs=0.3)


@pytest.mark.parametrize("kind", ["Vorbis", "Opus", "MP3", "MP3 from a pipe", "MP3 in WAV"])
def test_the_samples_are_libsndfiles_also_in_blocks(kind, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_SAMPLES", 5000)
    with soundfile.SoundFile(io.BytesIO(LOSSY[kind])) as clip:
        np.testing.assert_array_equal(decode(LOSSY[kind]).samples, clip.read(dtype="float32"))


@pytest.mark.parametrize("kind", LOSSLESS | LOSSY)
def test_a_cut_off_file_never_passes_as_a_shorter_one(kind):
    content = (LOSSLESS | LOSSY)[kind]
    for size in [0, 3, 30, *range(501, len(content) * 9 // 10, len(content) // 5)]:
        refused(content[:size])


@pytest.mark.parametrize("kind", ["WAV", "RIFX", "RF64", "AIFF", "NIST", "FLAC", "Vorbis", "MP3", "MP3 from a pipe"])
def test_one_missing_byte_is_noticed(kind):
    refused((LOSSLESS | LOSSY)[kind][:-1])


def test_an_mp3_file_that_is_cut_between_frames():
    with av.open(io.BytesIO(MP3)) as file:
        starts = [packet.pos for packet in file.demux() if packet.size]
    for start in starts[-5:-1]:  # The last frame holds only padding.
        refused(MP3[:start])


def test_an_mp3_file_whose_first_frame_misleads_about_the_length():
    sound = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 0.01 * np.sin(np.arange(80000) / 30)])
    content = encoded(sound, "MP3", "MPEG_LAYER_III", 44100)
    content = content[content.index(content[:2], 2) :]  # without the frame that states the length
    assert len(soundfile.read(io.BytesIO(content))[0]) < len(sound)
    found = decode(content).samples
    np.testing.assert_allclose(found[1105 + 20000 : 1105 + len(sound) - 1000], sound[20000:-1000], atol=0.002)


@pytest.mark.parametrize("kind", ["Vorbis", "Opus", "MP3"])
def test_joined_files_and_tags(kind):
    assert len(decode(LOSSY[kind] + ID3V1_TAG).samples) == LENGTH
    for between in (b"", ID3V1_TAG):
        assert 2 * LENGTH <= len(decode(LOSSY[kind] + between + LOSSY[kind]).samples) < 2 * LENGTH + 2500


ID3V2_TAG = b"ID3\3\0\0\0\0\1\0" + bytes(128)
WAVPACK = encoded_by_ffmpeg(SOUND, "wv", "wavpack")


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_tag_in_front_changes_nothing(kind):
    content = 2 * ID3V2_TAG + LOSSLESS[kind]
    np.testing.assert_array_equal(decode(content).samples, SOUND)
    assert read_header(io.BytesIO(content)).seconds == LENGTH / RATE


@pytest.mark.parametrize(
    "rest", [ID3V1_TAG, ID3V2_TAG, bytes(999), b"\xff" * 500, b"\r\n", b"LIST\x64\0\0\0" + b"x" * 100]
)
@pytest.mark.parametrize("content", [WAV, LOSSLESS["FLAC"], WAVPACK, MP3], ids=["WAV", "FLAC", "WavPack", "MP3"])
def test_metadata_and_padding_at_the_end_change_nothing(content, rest):
    np.testing.assert_array_equal(decode(content + rest).samples, decode(content).samples)


@pytest.mark.parametrize("kind", ["WAV", "RIFX", "RF64", "AIFF", "AU", "CAF", "FLAC", "FLAC from a pipe", "ALAC"])
def test_files_joined_by_cat_are_refused(kind):
    for content in (LOSSLESS[kind] * 2, LOSSLESS[kind] + ID3V1_TAG + WAV, LOSSY["Vorbis"] + LOSSLESS[kind]):
        with pytest.raises(UserError, match="second audio file starts at byte"):
            decode(content)


def test_samples_beyond_the_stated_size_are_refused():
    stale = WAV[:40] + (16000).to_bytes(4, "little") + WAV[44:]
    for content in (stale, WAV + ID3V2_TAG + MP3, LOSSLESS["AIFF"] + WAV[44:]):
        with pytest.raises(UserError, match="header leaves out its last"):
            decode(content)
    assert not graph_decoding._header(stale) and not graph_decoding._header(LOSSLESS["FLAC"] * 2)


def test_chained_ogg_streams_of_two_rates():
    assert len(decode(LOSSY["Vorbis"] + encoded(SOUND, "OGG", rate=2 * RATE)).samples) == LENGTH * 3 // 2


def test_an_ogg_file_may_lack_the_flag_of_its_end_but_not_half_a_page():
    content = LOSSY["Opus"]
    last_page = content.rindex(b"OggS")
    found = decode(content[:last_page]).samples
    np.testing.assert_array_equal(found, soundfile.read(io.BytesIO(content), len(found), dtype="float32")[0])
    for more in (2, 20, 60):
        refused(content[: last_page + more])
    refused(content[:last_page] + bytes(len(content) - last_page))


@pytest.mark.parametrize(
    ("kind", "position"),
    [("FLAC", 20000), ("FLAC", FLAC_SAMPLE_COUNT), ("FLAC from a pipe", 20000), ("Opus", 3000), ("Vorbis", -9)],
)
def test_damage_is_noticed_and_named(tmp_path, kind, position):
    content = bytearray((LOSSLESS | LOSSY)[kind])
    content[position] ^= 0xFF
    write_files(tmp_path, {"a.wav": WAV, "b.ogg": content})
    dataset = init_dataset({"class": "AudioFileDataset", "path": tmp_path, "audio": RAW})
    with pytest.raises(UserError, match=r"sequence 'b.ogg'.*\n.*(damaged|not a whole)"):
        list(dataset.sequences())


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.aac\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\nother.aac\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "playlist"],
)
def test_a_file_cannot_name_another(tmp_path, monkeypatch, text):
    monkeypatch.chdir(write_files(tmp_path, {"other.aac": LOSSY["AAC"], "list.m3u8": text}))
    with open("list.m3u8", "rb") as file, pytest.raises(UserError, match="known format"):
        decode(file)


def test_a_folder_takes_or_names_whatever_has_a_transcript(tmp_path):
    clips = {"a.wav": WAV, "b.mp4": LOSSLESS["ALAC"], "c.SND": LOSSLESS["AU"], "d.take1": WAV}
    others = {"a.mp4": LOSSLESS["ALAC"], "a.lab": "0 1 x", "README.md": "", "README.txt": "", "x.png": ""}
    write_files(tmp_path, clips | others | {f"{name}.txt": "words" for name in "abcd"})
    spec = {"class": "AudioFileDataset", "path": tmp_path, "audio": RAW}
    assert [seq.seq_tag for seq in init_dataset(spec).sequences()] == list(clips)
    write_files(tmp_path, {"e.shn": "ajkg", "e.txt": "words"})
    with pytest.raises(UserError, match=r"e\.shn'.*\n.*known format"):
        list(init_dataset(spec).sequences())


def test_samples_must_be_finite_and_not_too_many(monkeypatch):
    with pytest.raises(UserError, match="NaN"):
        decode(encoded(np.array([0, np.nan]), subtype="FLOAT"))
    monkeypatch.setattr(samples, "MAX_SAMPLES", LENGTH)
    with pytest.raises(UserError, match="more than 24,000 samples"):
        decode(WAV, 2 * RATE)


def test_resampling_and_mixing_down_in_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_SAMPLES", 5000)
    phase = 2 * np.pi * np.arange(44100) / 44100
    stereo = 0.5 * np.stack([np.sin(440 * phase), np.sin(10000 * phase)], axis=1)  # 16 kHz cannot hold the second
    found, rate = decode(encoded(stereo, rate=44100), 16000, mono=True)
    assert (rate, found.shape) == (16000, (16000,))
    np.testing.assert_allclose(found[200:-200], 0.25 * np.sin(2 * np.pi * 440 * np.arange(200, 15800) / 16000), 0, 1e-4)


# tensorflow-io


def clips_of(folder, **options):
    dataset = init_dataset({"class": "AudioFileDataset", "path": folder, "audio": RAW, **options})
    return [seq.features["data"][:, 0] for seq in dataset.sequences()]


@pytest.fixture
def fresh_decoder():
    graph_decoding._decoder.cache_clear()
    yield
    graph_decoding._decoder.cache_clear()


def test_tensorflow_io_is_an_option_that_never_falls_away(tmp_path, monkeypatch, fresh_decoder):
    monkeypatch.setitem(sys.modules, "tensorflow_io", None)
    write_files(tmp_path, {"a.wav": WAV})
    assert len(clips_of(tmp_path)) == 1
    with pytest.raises(UserError, match=r"option 'decoder':\n.*tensorflow-io does not load"):
        clips_of(tmp_path, decoder="tensorflow-io")


def test_tensorflow_io_gets_only_whole_files_of_its_encodings(tmp_path, monkeypatch, fresh_decoder):
    """Stock ops stand in for the package, which loads on one version of TensorFlow only."""
    import tensorflow as tf

    def as_integers(content, dtype):
        return tf.cast(tf.audio.decode_wav(content).audio * 2**15, dtype)

    audio = types.SimpleNamespace(decode_wav=as_integers, decode_flac=as_integers, decode_vorbis=lambda _: tf.zeros(1))
    monkeypatch.setitem(sys.modules, "tensorflow_io", types.SimpleNamespace(audio=audio))
    left, blocks = [], decoding.decoded_blocks
    monkeypatch.setattr(decoding, "decoded_blocks", lambda file: left.append(file.name[-5:]) or blocks(file))
    write_files(tmp_path, {"a.wav": WAV, "b.wav": encoded(SOUND, subtype="PCM_24")})
    np.testing.assert_allclose(clips_of(tmp_path, decoder="tensorflow-io"), [SOUND] * 2, atol=1e-6)
    assert left == ["b.wav"]
    for kind in ("WAV", "FLAC", "Vorbis"):
        content = (LOSSLESS | LOSSY)[kind]
        assert graph_decoding._header(content) and not graph_decoding._header(content[:-50])


def test_tensorflow_io_gives_libsndfiles_samples(fresh_decoder):
    pytest.importorskip("tensorflow_io")
    stereo = np.stack([signal(9000), signal(9000, seed=1)], axis=1)
    contents = [encoded(sound, kind) for kind in ["WAV", "FLAC", "OGG"] for sound in (SOUND, stereo, signal(1))]
    for content, found in zip(contents, graph_decoding.decode_in_graph(contents), strict=True):
        assert found.sample_rate == RATE
        np.testing.assert_allclose(found.samples, decode(content).samples, 0, 1e-6 if content[:3] == b"Ogg" else 0)
