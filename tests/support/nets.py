"""Run a network dict on a few sequences, and get plain arrays back."""

from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import returnn_tf.layers  # noqa: F401
from returnn_tf.base import Config
from returnn_tf.network import ExternData, Mode, VariableStore, build, resolve
from returnn_tf.tensor import RunContext, batch_dim, feed_spec, lengths_key, ops

EXTERN_DATA = {
    "data": {"dim": 4},
    "frames": {"dim": 3, "sparse": True},
    "classes": {"dim": 3, "sparse": True},
    "speaker": {"dim": 2, "shape": (2,)},
}


def sequences(lengths=(5, 7, 2), seed=0):
    """The key "frames" has a label for each frame of "data". "classes" is shorter, and ends with its only 0."""
    rng = np.random.default_rng(seed)
    return [
        {
            "data": rng.normal(size=(length, 4)).astype("float32"),
            "frames": rng.integers(0, 3, length).astype("int32"),
            "classes": np.int32([*rng.integers(1, 3, max(length // 2 - 1, 0)), 0]),
            "speaker": rng.normal(size=2).astype("float32"),
        }
        for length in lengths
    ]


class RandomStore(VariableStore):
    """No parameter is 0 or 1, so that none can be left out unnoticed."""

    def get(self, name, shape, initializer, trainable):
        def random(shape, rng):
            return rng.uniform(0.5, 1.5, shape) if name.endswith("variance") else rng.normal(0, 0.6, shape)

        return super().get(name, shape, random, trainable)


class Result(NamedTuple):
    """`outputs[name][n]` is the n-th sequence without padding; if the layer has a beam, a list of hypotheses."""

    outputs: dict
    scores: dict
    losses: dict
    objective: float
    gradients: dict
    updates: dict

    @property
    def output(self):
        return self.outputs["output"]


class Net:
    def __init__(
        self,
        layers,
        *,
        outputs=("output",),
        search=False,
        losses=None,
        gradients=False,
        extern_data=EXTERN_DATA,
        store=None,
        config=None,
        **settings,
    ):
        self.store = store or RandomStore()
        self.extern_data = ExternData(extern_data)
        mode = Mode(losses=not search if losses is None else losses, search=search)
        self.graph = resolve(layers, self.extern_data, mode, outputs)
        self.templates = {key: self.extern_data[key] for key in self.graph.data_keys or ["data"]}
        config = config if isinstance(config, Config) else Config(config)
        settings = {"config": config, **settings}

        def trace(batch, step):
            with RunContext(self.store, step=step, **settings) as run:
                self.network = build(self.graph, self.extern_data.bind(batch))
                return self._fetch(run, outputs or (), gradients)

        self.function = tf.function(trace, autograph=False).get_concrete_function(
            feed_spec(self.templates), tf.TensorSpec([], tf.int64)
        )

    @property
    def params(self):
        return {name: variable.numpy().astype("float64") for name, variable in self.store.variables.items()}

    def __call__(self, batch, padding=0, step=0):
        """`padding` is what dense inputs hold in their padded frames."""
        fetched = self.function(self._padded(batch, padding), tf.constant(step, tf.int64))
        outputs, *rest = tf.nest.map_structure(lambda x: x if x is None else x.numpy(), fetched)
        return Result({name: _unpadded(*value) for name, value in outputs.items()}, *rest)

    def _fetch(self, run, names, with_gradients):
        outputs, scores = {}, {}
        for name in names:
            x = self.network[name]
            rows = [batch_dim, *filter(None, [x.beam_dim])]
            sizes = [ops.expand_to(run.sizes(dim), rows).raw if dim.size is None else None for dim in x.own_dims]
            outputs[name] = ops.expand_to(x, [*rows, *x.own_dims]).raw, sizes
            if x.beam_dim:
                scores[name] = self.network.scores(name).raw
        losses = {
            name: {"score": v.score, "error": v.error, "count": v.count, **v.counters} for name, v in run.losses.items()
        }
        objective, variables = run.objective(), self.store.trainable if with_gradients else {}
        found = tf.gradients(objective, list(variables.values()), unconnected_gradients="zero") if variables else []
        gradients = {name: tf.convert_to_tensor(each) for name, each in zip(variables, found, strict=True)}
        return outputs, scores, losses, objective, gradients, {v.name[:-2]: value for v, value in run.updates}

    def _padded(self, batch, padding):
        tensors = {}
        for key, template in self.templates.items():
            arrays = [sequence[key] for sequence in batch]
            values = np.full((len(batch), *np.max([a.shape for a in arrays], 0).astype(int)), 0, template.dtype)
            values[:] = bool(padding) if template.sparse_dim else padding
            for row, array in enumerate(arrays):
                values[(row, *map(slice, array.shape))] = array
            tensors[key] = tf.constant(values)
            for index, axis in enumerate(axis for axis, dim in enumerate(template.dims[1:]) if dim.is_dynamic):
                tensors[lengths_key(key, index)] = tf.constant([array.shape[axis] for array in arrays])
        return tensors


def _unpadded(values, sizes):
    if values.ndim == len(sizes):
        return values[tuple(map(slice, sizes))] if sizes else values
    return [
        _unpadded(row, [each if each is None else each[index] for each in sizes]) for index, row in enumerate(values)
    ]


def all_nodes(graph):
    """The nodes of a `tf.Graph`, and those in the bodies of its loops and branches."""
    definition = graph.as_graph_def()
    return [*definition.node, *(node for function in definition.library.function for node in function.node_def)]


def assert_close(found, wanted, tolerance=2e-4):
    """For nests of lists and dicts with arrays in them, whose shapes must agree too."""
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list) and isinstance(found, list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, tolerance)
    elif wanted is None:
        assert found is None
    else:
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(np.float64(found), np.float64(wanted), tolerance, tolerance, equal_nan=False)


def assert_gradients_match_differences(net, batch):
    """Along one random direction for each parameter. `net` must have been made with `gradients`."""
    result, rng = net(batch), np.random.default_rng(0)
    assert any(each.any() for each in result.gradients.values())

    def slope(variable, direction, step):
        start, values = variable.numpy(), []
        for sign in (1, -1):
            variable.assign(start + sign * step * direction)
            values.append(float(net(batch).objective))
        variable.assign(start)
        return (values[0] - values[1]) / (2 * step)

    for name, gradient in result.gradients.items():
        direction = rng.normal(size=gradient.shape) / np.sqrt(gradient.size)
        wanted = pytest.approx((gradient * direction).sum(), rel=0.02, abs=3e-3 + 3e-5 * abs(float(result.objective)))
        # A long step may cross a kink, and a short one drowns in the rounding of float32.
        assert any(slope(net.store.variables[name], direction, step) == wanted for step in (4e-3, 1e-3)), name
