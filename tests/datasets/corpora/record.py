"""Write `recorded/` with the real Lhotse, kaldiio and kaldi-native-io: manifests, and the samples that they load.

Run it where those packages are installed. The tests need only its files.
"""

import os
import shutil
from pathlib import Path

import kaldi_native_io
import kaldiio
import numpy as np
import soundfile
from lhotse import AudioSource, CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.kaldi import export_to_kaldi


def write_audio():
    time = np.arange(1600) / 8000
    tones = [0.4 * np.sin(2 * np.pi * (hertz + 900 * time) * time) for hertz in (200, 450, 700)]
    soundfile.write("stereo.wav", np.stack(tones[:2], 1), 8000)
    soundfile.write("mono.flac", tones[2], 16000)
    soundfile.write("third.flac", tones[2], 8000)


def manifests():
    def recording(name, *sources):
        return Recording(name, [AudioSource(*source) for source in sources], 8000, 1600, 0.2)

    recordings = RecordingSet.from_recordings(
        [
            Recording.from_file("stereo.wav"),
            Recording.from_file("mono.flac"),
            recording("meeting", ("file", [0], "third.flac"), ("file", [1, 2], "stereo.wav")),
            recording("piped", ("command", [0], "cat third.flac")),
        ]
    )
    supervisions = SupervisionSet.from_segments(
        [
            SupervisionSegment("left", "stereo", 0.0, 0.05, 0, "a b", speaker="anna"),
            SupervisionSegment("right", "stereo", 0.1025, 0.0975, 1, "grün", speaker="bo"),
            SupervisionSegment("fast", "mono", 0.03, 0.04, 0, "c", speaker="anna"),
            SupervisionSegment("far", "meeting", 0.01, 0.05, 2, "b", speaker="bo"),
            SupervisionSegment("said", "piped", 0.12, 0.05, 0, "a", speaker="bo"),
        ]
    )
    return recordings, supervisions


def write_lhotse():
    recordings, supervisions = manifests()
    recordings.to_file("toy_recordings_dev.jsonl.gz")
    supervisions.to_file("toy_supervisions_dev.jsonl.gz")
    whole = CutSet.from_manifests(recordings, supervisions)
    cuts = whole.trim_to_supervisions(keep_overlapping=False).to_eager()
    right = cuts["right"]
    changed = [right.perturb_speed(0.9), right.perturb_volume(0.5), right.resample(16000, affix_id=True)]
    cuts = CutSet.from_cuts([*cuts, *changed, next(cut for cut in whole if cut.recording_id == "stereo")])
    cuts.to_file("cuts.jsonl")
    CutSet.from_cuts([right]).to_file("cuts.json")
    CutSet.from_cuts([right.mix(cuts["left"])]).to_file("mixed.jsonl")
    CutSet.from_cuts([right.perturb_tempo(1.1)]).to_file("tempo.jsonl")
    CutSet.from_cuts([right.truncate(duration=0.02)]).to_file("truncated.jsonl")
    CutSet.from_cuts([cut for cut in whole if cut.recording_id == "meeting"]).to_file("array.jsonl")
    simple = supervisions.filter(lambda each: each.id in ("fast", "said"))
    export_to_kaldi(recordings.filter(lambda each: each.id in ("mono", "piped")), simple, "exported")
    return {cut.id: cut.load_audio() for cut in cuts}


def write_archives():
    samples, rate = soundfile.read("third.flac", dtype="int16")
    os.mkdir("archives")
    with kaldi_native_io.WaveWriter("ark,scp:kaldi.ark,archives/wav.scp") as writer:
        for name, part in ("first", samples[:300]), ("second", samples[300:700]):
            writer.write(name, kaldi_native_io.WaveData(rate, kaldi_native_io.FloatMatrix(np.float32([part]))))
    clips = {"third": (samples[700:], rate)}
    options = {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}
    kaldiio.save_ark("flac.ark", clips, "archives/wav.scp", append=True, **options)


if __name__ == "__main__":
    folder = Path(__file__).with_name("recorded")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    write_audio()
    np.savez_compressed("loaded.npz", **write_lhotse())
    write_archives()
