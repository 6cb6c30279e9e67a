"""Plays RASR's trainer: takes its options, imports the module that they name, and makes RASR's calls into it.

Segment i is "corpus/rec/i", with i + 2 frames. `--fault=KIND:N` fails before the segment at position N.
"""

import importlib
import json
import os
import random
import signal
import sys
import time

import numpy as np

options = dict(word.lstrip("-*.").partition("=")[::2] for word in sys.argv[1:])
fault, _, fault_position = options.get("fault", "").partition(":")


def load(prefix):
    sys.path.insert(0, options[f"{prefix}pymod-path"])
    return importlib.import_module(options[f"{prefix}pymod-name"])


def read_list(option):
    with open(options[option]) as file:
        return file.read().split()


def segment_names():
    names = [f"corpus/rec/{i}" for i in range(6)]
    if "corpus.segments.file" in options:
        names = [name for name in names if name in read_list("corpus.segments.file")]
    if "corpus.segment-order" in options:
        names = [name for name in read_list("corpus.segment-order") if name in names]
    if options.get("corpus.segment-order-shuffle") == "true":
        random.Random(int(options["seed"])).shuffle(names)
    names = names[int(options.get("corpus.select-partition", 0)) :: int(options.get("corpus.partition", 1))]
    module = load("python-segment-order-")
    return module.getSegmentList(corpusName="corpus", segmentList=names, segmentsInfo=None, config="")


def fail_at(position):
    if fault_position != str(position):
        return
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stall":
        time.sleep(60)
    if fault == "garbage":
        descriptor = dict(pair.split(":") for pair in options["pymod-config"].split(","))["c2p_fd"]
        os.write(int(descriptor), b"\x04\0\0\0oops")
    if fault in ("fail", "quit"):
        sys.exit(3 if fault == "fail" else 0)


def segments(names):
    for position, name in enumerate(names):
        fail_at(position)
        i = int(name.rpartition("/")[2])
        features = np.asfortranarray(100 * i + np.arange(3 * (i + 2), dtype=np.float32).reshape(3, -1))
        alignment = np.arange(i + 2, dtype=np.int32)[:: int(options.get("step", 1))] % int(options.get("labels", 5))
        yield name, features, alignment, " A " + "b " * i


def run_trainer(module, names, mode):
    settings = {"allowDownsampling": False, "cudaEnabled": 0, "cudaActiveGpu": -1}
    module.init(inputDim=3, outputDim=5, config=options["pymod-config"], targetMode=mode, **settings)
    for name, features, alignment, orth in segments(names):
        common = {"features": features, "weights": None, "segmentName": name}
        if mode == "target-alignment":
            module.feedInputAndTargetAlignment(targetAlignment=alignment, **common)
        elif mode == "unsupervised":
            module.feedInputUnsupervised(**common)
        else:
            speaker = {"speaker_name": "x", "speaker_gender": None}
            module.feedInputAndTarget(alignment=alignment, orthography=orth, **speaker, **common)
    module.exit()


def run_control(module, names):
    identity = {"name": "Sprint.PythonControl", "sprint_unit": "stand-in", "reference": None, "version_number": 5}
    control = module.init(config=options["pymod-config"], callback=None, **identity)
    control.init_processing(input_dim=3, output_dim=5)
    for name, features, alignment, orth in segments(names):
        targets = {"orthography": orth.encode(), "alignment": alignment, "soft_alignment": None}
        control.process_segment(name=name, features=features, speaker_name=f"s{len(alignment) % 2}", **targets)
    control.exit()


if __name__ == "__main__":
    if "record" in options:
        with open(options["record"], "a") as record:
            print(json.dumps({"pid": os.getpid(), "words": sys.argv[1:]}), file=record)
    fail_at("start")
    if options.get("mode") == "control":
        run_control(load(""), segment_names())
    else:
        run_trainer(load(""), segment_names(), options.get("mode", "target-generic"))
    fail_at("end")
