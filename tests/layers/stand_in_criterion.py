"""Plays RASR as a criterion: takes its options, imports the module that they name, and makes RASR's calls into it.

A segment's name ends with its label. Its automaton has that label at least once, and then class 0 at least once; its
loss is the cross entropy with the label in all frames. `--mode` chooses among RASR's ways to call. With the label 9,
the segment is skipped or has no path. `--fault=KIND` strikes at the label 2, and `--loss=VALUE` is its loss. A name
begins with the number of frames and a dash. tests/rasr has the tests with RASR itself.
"""

import functools
import importlib
import os
import signal
import sys
import time

import numpy as np

options = dict(word.lstrip("-*.").partition("=")[::2] for word in sys.argv[1:])


def label_of(name):
    label, fault = int(name[-1]), options.get("fault") if name.endswith("2") else None
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stall":
        time.sleep(60)
    if fault == "unknown":
        raise KeyError("no such segment")
    return label


def criterion(posteriors, alignment):
    """The cross entropy of [classes, frames], and its gradient before the softmax."""
    if options.get("training-criterion") == "none":
        return 0.0, np.zeros_like(posteriors)
    if alignment[0] == 2 and "loss" in options:
        return float(options["loss"]), np.zeros_like(posteriors)
    signal = posteriors - np.eye(len(posteriors))[alignment].T
    loss = -np.log(posteriors[alignment, np.arange(len(alignment))]).sum()
    return loss, signal[:, 1:] if options.get("fault") == "shape" else signal


def aligned_segments():
    for name in module.getSegmentList(**segment_order([])):
        if (label := label_of(name)) != 9:
            yield name, np.full(int(name.split("-")[0]), label, np.uint32)


@functools.cache
def transcripts():
    """RASR goes through its corpus when a transcript is first needed, in Python's segment order if that is on."""
    names = [f"{frames}-{label}" for frames in range(9) for label in range(10)]
    if options.get("python-segment-order") == "true":
        names = module.getSegmentList(**segment_order(names))
    return dict.fromkeys(names, "some text")


def segment_order(names):
    config = options["python-segment-order-config"]
    return {"corpusName": "c", "segmentList": names, "segmentsInfo": None, "config": config}


def callback(action, *arguments, **named):
    if action == "export_allophone_state_fsa_by_segment_name":
        label = transcripts()[arguments[0]] and label_of(arguments[0])
        arcs = np.uint32([(0, 1, label), (1, 1, label), (1, 2, 0), (2, 2, 0)][: 0 if label == 9 else 4])
        return 3, len(arcs), arcs.T.flatten(), np.float32([0, 1, 0.5, 0.25][: len(arcs)])
    if action != "calculate_criterion":
        raise ValueError(f"unknown command {action!r}")
    # RASR aborts on a transcript in place of the alignment, and on any other kind of error signal.
    assert named.pop("output_error_type") == "error-signal-before-softmax"
    assert (named["alignment"].dtype.kind, options["layer-type"]) == ("f", "softmax")
    return criterion(named["posteriors"], named["alignment"].astype(int))


def run_segment_loop(control):
    for position, (name, alignment) in enumerate(aligned_segments()):
        if position == 0:
            control.init_processing(input_dim=1, output_dim=3)
        control.process_segment(
            name=name,
            orthography=b"some text",
            speaker_name=None,
            features=np.zeros((1, len(alignment)), np.float32),
            alignment=None if options.get("extract-alignments") == "false" else alignment,
            soft_alignment=None,
        )
    control.exit()


def run_network(control):
    """A network of the Python layer and a softmax."""
    layer = module.SprintNnPythonLayer(config=options["pymod-config"])
    layer.setOutputDimension(size=3)
    layer.setInputDimension(stream=0, size=1)
    for name, alignment in aligned_segments():
        control.init_segment(segment_name=name)
        scores = np.exp(layer.forward(input=[np.zeros((1, len(alignment)), np.float32)]))
        loss, signal = criterion(scores / scores.sum(0), alignment)
        control.notify_segment_loss(segment_name=None, loss=loss)
        if options.get("estimator", "dry-run") == "dry-run":
            layer.backpropagate(errorSignalIn=signal)
    layer.finalize()


if __name__ == "__main__":
    if "record" in options:
        with open(options["record"], "a") as record:
            print(os.getpid(), file=record)
    sys.path.insert(0, options["pymod-path"])
    module = importlib.import_module(options["pymod-name"])
    identity = {"name": "Sprint.PythonControl", "reference": None, "sprint_unit": "stand-in", "version_number": 5}
    control = module.init(config=options["pymod-config"], callback=callback, **identity)
    if options.get("mode", "loop") == "loop":
        control.run_control_loop(callback=callback)
        control.exit()
    elif options["mode"] == "segments":
        run_segment_loop(control)
    else:
        run_network(control)
