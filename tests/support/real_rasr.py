"""RASR itself, for the tests that need it. RETURNN_TF_RASR names the folder of its programs and its Python module."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from returnn_tf.datasets.rasr.writer import writing_cache

FOLDER = os.environ.get("RETURNN_TF_RASR") and Path(os.environ["RETURNN_TF_RASR"]).absolute()
needs_rasr = pytest.mark.skipif(not FOLDER, reason="RETURNN_TF_RASR names no folder with RASR's programs")

# In a process of its own, because RASR aborts on an error.
_RECOGNIZE = """
import json, sys, librasr, numpy
config, *settings = sys.argv[1:]
if "onnx-transducer" in open(config).read():
    import label_scorer
    label_scorer.register()
options = librasr.Configuration()
options.set_from_file(config)
for setting in settings:
    options.set(*setting.split("="))
search = librasr.SearchAlgorithm(options)
found = [search.recognize_segment(features) for features in numpy.load("segments.npz").values()]
with open("found.json", "w") as file:
    json.dump([[(item.lemma, item.end_time - item.start_time, item.am_score) for item in x] for x in found], file)
"""


def program(name):
    """An installation adds the architecture to the name, as in nn-trainer.linux-x86_64-standard."""
    return str(min(FOLDER.glob(f"{name}*")))


def run(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=900)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout + done.stderr


def recognize(config, segments, *settings):
    """For each segment librasr's best labels, the frames that each lasts, and their total log probability."""
    np.savez("segments.npz", *segments)
    path = os.pathsep.join(map(str, [FOLDER, Path(config).parent]))
    run(sys.executable, "-c", _RECOGNIZE, str(config), *settings, PYTHONPATH=path)
    found = [list(zip(*items, strict=True)) for items in json.loads(Path("found.json").read_text())]
    return [(list(labels), list(frames), -scores[-1]) for labels, frames, scores in found]


def word_scores(folder, text_file):
    """lm-util's log probability of each word and each end of a sentence, by the language model in `folder`."""
    options = {"config": f"{folder}/lm.config", "*.lexicon.file": f"{folder}/lm_lexicon.xml"}
    options |= {"file": text_file, "score-file": "scores.txt"}
    run(program("lm-util"), "--action=compute-perplexity-from-text-file", *(f"--{k}={v}" for k, v in options.items()))
    return -np.array([float(line.split()[-1]) for line in Path("scores.txt").read_text().splitlines()])


def write_corpus(features, transcripts, alignments=()):
    """A Bliss corpus of the segments "c/r/0" and so on, and a flow that reads their caches. Returns RASR's options."""
    segments = (f'<segment name="{i}" start="0" end="1"><orth>{x}</orth></segment>' for i, x in enumerate(transcripts))
    recording = f'<recording name="r" audio="none.wav">{"".join(segments)}</recording>'
    Path("corpus.xml").write_text(f'<?xml version="1.0"?><corpus name="c">{recording}</corpus>')
    nodes = ""
    for port, sequences in {"features": features, "alignments": alignments}.items():
        if sequences:
            with writing_cache(f"{port}.cache") as cache:
                for index, frames in enumerate(sequences):
                    cache.add(f"c/r/{index}", frames)
            node = f'<node name="{port}" filter="generic-cache" id="$(id)" path="{port}.cache"/>'
            nodes += f'<out name="{port}"/>{node}<link from="{port}" to="network:{port}"/>'
    Path("cache.flow").write_text(f'<?xml version="1.0"?><network name="network"><param name="id"/>{nodes}</network>')
    return ["--*.corpus.file=corpus.xml", "--*.feature-extraction.file=cache.flow"]
