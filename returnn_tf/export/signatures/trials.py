"""The calls that signatures are tried on."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from returnn_tf.base.errors import located
from returnn_tf.datasets import BatchOptions, Dataset
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.export.signatures.padding import as_from_dataset
from returnn_tf.export.signatures.signature import Signature, on_arrays
from returnn_tf.export.stepping.own_search import forced_trial
from returnn_tf.export.verification import Arrays, Trial, trials_on_batches
from returnn_tf.streaming.stepper import IS_LAST
from returnn_tf.tensor import Template

__all__ = ["trials_for"]

_HINT = """A decoder that draws random numbers, or mixes its hypotheses, cannot run step by step.
--signatures exports the model without 'step'."""


def trials_for(signatures: Mapping[str, Signature], dataset: Dataset | None) -> list[Trial]:
    """Each signature on the first sequences of the `dataset`, and on random batches."""
    trials = []
    for name, signature in signatures.items():
        if signature.reference:
            with located(f"signature {name!r}"):
                given = list(_from_dataset(dataset, signature.templates))
                trials += trials_on_batches(functools.partial(_trials, name, signature), signature.templates, given)
    return trials


def _trials(name: str, signature: Signature, batch: Arrays) -> list[Trial]:
    assert signature.reference
    inputs = signature.example(batch)
    arguments, expected = {"name": name, "inputs": inputs}, signature.reference(inputs)
    if signature.starts_decoder:
        return [forced_trial(f"signatures {name!r} and 'step'", arguments, expected, _HINT)]
    if signature.takes_pieces:
        return [_stream_trial(name, signature, inputs, expected)]
    unsaved = functools.partial(on_arrays(signature.function), inputs)
    return [Trial(f"signature {name!r}", "call", arguments, expected, before_saving=unsaved)]


def _stream_trial(name: str, signature: Signature, inputs: Arrays, expected: Arrays) -> Trial:
    """The pieces have random sizes. Two are empty, and one has a single frame or sample."""
    [(key, whole)] = inputs.items()
    cuts = np.random.default_rng(len(whole)).integers(len(whole), size=8)
    parts = np.split(whole, sorted([0, *cuts, cuts[0], cuts[1] + 1]))
    pieces = [{key: part, IS_LAST: np.array(part is parts[-1])} for part in parts]
    specs = {key: spec for key, spec in signature.inputs.items() if key.startswith("state_")}
    state = {key: np.zeros([size or 0 for size in x.shape], x.dtype.as_numpy_dtype) for key, x in specs.items()}

    def joined(steps: Arrays) -> Arrays:
        outputs = {name: [steps[f"{name} {index}"] for index in range(len(pieces))] for name in expected}
        return {name: each[-1] if name == "score" else np.concatenate(each) for name, each in outputs.items()}

    def unsaved() -> Arrays:
        steps, given = Arrays(), state
        for index, piece in enumerate(pieces):
            outputs = on_arrays(signature.function)(piece | given)
            given = {key: outputs.pop(key) for key in state}
            steps |= {f"{key} {index}": x for key, x in outputs.items()}
        return joined(steps)

    arguments = {"name": name, "pieces": pieces, "state": state}
    return Trial(f"signature {name!r}", "streamed", arguments, expected, joined, before_saving=unsaved)


def _from_dataset(dataset: Dataset | None, templates: Mapping[str, Template]) -> Iterator[Arrays]:
    """The first three sequences together, and the fourth alone."""
    if not dataset or not templates or not templates.keys() <= {*dataset.get_data_keys(), "seq_tag", "seq_idx"}:
        return
    dataset.chunking = None
    dataset.init_seq_order(1)
    with closing(iter(Feed(dataset, templates, BatchOptions(max_seqs=3)))) as feed:
        batches = [batch.tensors for batch in itertools.islice(feed, 2)]
    dataset.finish_epoch()
    for rows, batch in zip((3, 1), batches, strict=False):
        cut = as_from_dataset({key: values[:rows] for key, values in batch.items()}, templates)
        yield {key: values.numpy() for key, values in cut.items()}
