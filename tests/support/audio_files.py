"""Small audio files and corpora for tests."""

import io
import zipfile

import av
import numpy as np
import soundfile

RATE = 8000
WORDS = {"labels": ["<unk>", "a", "b", "c"], "unknown_label": None}
RAW = {"features": "raw", "peak_normalization": False}


def signal(length=2000, seed=0):
    """A rising tone in noise, with values that 16 bits hold exactly."""
    time = np.arange(length) / RATE
    samples = 0.4 * np.sin(2 * np.pi * (300 + 2000 * time) * time) + 0.05 * np.random.RandomState(seed).randn(length)
    return np.round(samples * 2**15) / 2**15


def encoded(samples, kind="WAV", subtype=None, rate=RATE, **options):
    buffer = io.BytesIO()
    if kind != "OGG" and subtype is None:
        samples = np.round(samples * 2**15).astype(np.int16)
    soundfile.write(buffer, samples, rate, format=kind, subtype=subtype, **options)
    return buffer.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded_by_ffmpeg(samples, container, codec, *, piped=False, rate=RATE, **options):
    """A program that writes to a pipe cannot go back to fill in the length."""
    buffer = _Pipe() if piped else io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono", bit_rate=32000)
        frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(path)


def ogg_zip_files(name="corpus", count=10):
    """Clip i is `signal(length, seed=i)`. Durations and texts vary without order."""
    entries, files = [], {}
    for i in range(count):
        length = 1600 + 160 * (i * 7 % 10)
        text = " ".join("abc"[(i + k) % 3] for k in range(1 + i * 3 % 7))
        entries.append({"text": text, "duration": length / RATE, "file": f"{i}.wav", "seq_name": f"{name}-{i}"})
        files[f"{name}/{i}.wav"] = encoded(signal(length, i))
    return files | {f"{name}.txt": repr(entries)}


def librispeech_files(part, speakers, suffix=".flac"):
    files = {}
    for speaker in speakers:
        folder = f"{part}/{speaker}/5"
        lines = [
            f"{speaker}-5-{i:04} {' '.join('ABC'[k % 3] for k in range(1 + (speaker + 5 * i) % 9))}\n" for i in range(4)
        ]
        files[f"{folder}/{speaker}-5.trans.txt"] = "".join(lines)
        for i in range(4):
            kind = "FLAC" if suffix == ".flac" else "OGG"
            files[f"{folder}/{speaker}-5-{i:04}{suffix}"] = encoded(signal(800 + 80 * i, speaker), kind)
    return files
