"""A transducer (RNN-T; Graves, 2012) on any encoder: its prediction networks, its joint network, and the whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.containers import ModuleList
from returnn_tf.frontend.modules.linear import Embedding, Linear
from returnn_tf.frontend.modules.lstm import LSTM
from returnn_tf.frontend.modules.parts import Part, as_dim, build, require_dim, static_size
from returnn_tf.frontend.modules.transducer_search import TransducerResult, transducer_search
from returnn_tf.frontend.settings import setting

__all__ = ["ContextPredictionNetwork", "JointNetwork", "LstmPredictionNetwork", "Transducer"]

_Call = tuple["Transducer", rf.Tensor, rf.Dim]
_calls: ContextVar[list[_Call] | None] = ContextVar("calls of transducers", default=None)


@contextmanager
def calls_noted() -> Iterator[list[_Call]]:
    """Each `Transducer` that computes its logits in the block, with the encoder's frames and their dim."""
    calls: list[_Call] = []
    with setting(_calls, calls):
        yield calls


class LstmPredictionNetwork(rf.Module):
    """A prediction network that sees all earlier labels: an embedding and LSTMs.

    A call takes labels along `spatial_dim`, which may be `single_step_dim`, and gives the output after each of them,
    and the new state.

    Args:
        class_dim: The labels and the blank, which is the first input.
        out_dim: The units of each LSTM.
        num_layers: The number of LSTMs.
        embed_dim: The size of the embedding; by default `out_dim`.
        dropout: The dropout rate before each LSTM, and of the output.

    Example:
        >>> classes, time = rf.Dim(5, name="classes"), rf.Dim(3, name="time")
        >>> network = rf.LstmPredictionNetwork(classes, rf.Dim(8, name="units"))
        >>> labels = rf.convert_to_tensor([4, 1, 2], dims=[time], sparse_dim=classes)
        >>> network(labels, spatial_dim=time, state=network.default_initial_state(batch_dims=[]))[0].batch_shape
        (3, 8)
    """

    def __init__(
        self,
        class_dim: rf.Dim,
        out_dim: rf.Dim | int,
        *,
        num_layers: int = 1,
        embed_dim: rf.Dim | int | None = None,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if not isinstance(num_layers, int) or num_layers < 1:
            raise UserError(f"'num_layers' is a positive whole number, not {num_layers!r}.")
        self.out_dim, self.dropout = as_dim(out_dim, "out_dim"), dropout
        self.embedding = Embedding(class_dim, as_dim(embed_dim or self.out_dim, "embed_dim"))
        inputs = [self.embedding.out_dim, *[self.out_dim] * (num_layers - 1)]
        self.layers: ModuleList[LSTM] = ModuleList([LSTM(in_dim, self.out_dim) for in_dim in inputs])

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim]) -> rf.State:
        """The state before the first label, for sequences over `batch_dims`."""
        return rf.State({name: lstm.default_initial_state(batch_dims=batch_dims) for name, lstm in self.layers.items()})

    def __call__(self, labels: rf.Tensor, *, spatial_dim: rf.Dim, state: rf.State) -> tuple[rf.Tensor, rf.State]:
        x, new_state = self.embedding(labels), rf.State()
        for name, lstm in self.layers.items():
            x, new_state[name] = lstm(rf.dropout(x, self.dropout), spatial_dim=spatial_dim, state=state[name])
        return rf.dropout(x, self.dropout), new_state


class ContextPredictionNetwork(rf.Module):
    """A prediction network that sees only the last labels, and is called "stateless" (Ghodsi et al., 2020).

    Its output is the ReLU of a sum of embeddings, one for each place in the context. Places before the first input add
    nothing. It is called like `LstmPredictionNetwork`.

    Args:
        class_dim: The labels and the blank, which is the first input.
        out_dim: The features of the output.
        context_size: How many labels it sees.
        dropout: The dropout rate of the output.

    Example:
        >>> classes, time = rf.Dim(5, name="classes"), rf.Dim(4, name="time")
        >>> network = rf.ContextPredictionNetwork(classes, 8, context_size=1)
        >>> labels = rf.convert_to_tensor([4, 1, 2, 1], dims=[time], sparse_dim=classes)
        >>> y, _ = network(labels, spatial_dim=time, state=network.default_initial_state(batch_dims=[]))
        >>> np.array_equal(y.raw_tensor[1], y.raw_tensor[3])
        True
    """

    def __init__(
        self, class_dim: rf.Dim, out_dim: rf.Dim | int, *, context_size: int = 2, dropout: float = 0.1
    ) -> None:
        super().__init__()
        if not isinstance(context_size, int) or context_size < 1:
            raise UserError(f"'context_size' is a positive whole number, not {context_size!r}.")
        self.out_dim, self.dropout = as_dim(out_dim, "out_dim"), dropout
        self.embeddings: ModuleList[Embedding] = ModuleList(
            [Embedding(class_dim, self.out_dim) for _ in range(context_size)]
        )

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim]) -> list[rf.Tensor]:
        """The earlier labels, the latest first, for sequences over `batch_dims`. -1 stands for none."""
        return [rf.constant(-1, dims=batch_dims, dtype="int32") for _ in range(len(self.embeddings) - 1)]

    def __call__(
        self, labels: rf.Tensor, *, spatial_dim: rf.Dim, state: Sequence[rf.Tensor]
    ) -> tuple[rf.Tensor, list[rf.Tensor]]:
        total, new_state = self.embeddings[0](labels), []
        context = rf.set_sparse_dim(rf.cast(labels, "int32"), None)
        for place, earlier in enumerate(state, 1):
            latest, context = _delayed(context, earlier, spatial_dim)
            new_state.append(latest)
            embedded = self.embeddings[place](rf.set_sparse_dim(rf.maximum(context, 0), labels.sparse_dim))
            total += rf.where(context >= 0, embedded, 0.0)
        return rf.dropout(rf.relu(total), self.dropout), new_state


def _delayed(labels: rf.Tensor, earlier: rf.Tensor, spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Tensor]:
    """With `earlier` put before `labels`: the last of all, and the others."""
    if spatial_dim == rf.single_step_dim:
        return labels, earlier
    sizes = spatial_dim.get_size_tensor()
    last = rf.where(sizes > 0, rf.gather(labels, indices=rf.maximum(sizes - 1, 0), axis=spatial_dim), earlier)
    shifted = rf.shift_right(labels, axis=spatial_dim, pad_value=0)
    return last, rf.where(rf.range_over_dim(spatial_dim) == 0, earlier, shifted, allow_broadcast_all_sources=True)


class JointNetwork(rf.Module):
    """The logits of the classes: `logits(activation(encoder_projection(frame) + prediction_projection(output)))`.

    A call takes the two projections, so that a search computes each only once.

    Args:
        encoder_dim: The encoder's features.
        prediction_dim: Those of the prediction network.
        class_dim: The labels and the blank.
        hidden_dim: The features of the sum.
        activation: Applied to the sum.

    Example:
        >>> time, places, features = rf.Dim(7, name="time"), rf.Dim(3, name="places"), rf.Dim(4, name="features")
        >>> joint = rf.JointNetwork(features, features, rf.Dim(5, name="classes"), hidden_dim=8)
        >>> frames = joint.encoder_projection(rf.ones([time, features]))
        >>> joint(frames, joint.prediction_projection(rf.ones([places, features]))).batch_shape
        (7, 3, 5)
    """

    def __init__(
        self,
        encoder_dim: rf.Dim,
        prediction_dim: rf.Dim,
        class_dim: rf.Dim,
        *,
        hidden_dim: rf.Dim | int,
        activation: Part = rf.tanh,
    ) -> None:
        super().__init__()
        self.hidden_dim, self.activation = as_dim(hidden_dim, "hidden_dim"), build("activation", activation)
        self.encoder_projection = Linear(encoder_dim, self.hidden_dim)
        self.prediction_projection = Linear(prediction_dim, self.hidden_dim, with_bias=False)
        self.logits = Linear(self.hidden_dim, class_dim)

    def __call__(self, frames: rf.Tensor, outputs: rf.Tensor) -> rf.Tensor:
        for x in frames, outputs:
            require_dim(self, x, self.hidden_dim)
        # This order of the axes is the one that the loss and the search read.
        dims = dict.fromkeys([*frames.remaining_dims(self.hidden_dim), *outputs.remaining_dims(self.hidden_dim)])
        total = rf.combine_bc(frames, "+", outputs).copy_transpose([*dims, self.hidden_dim])
        return self.logits(self.activation(total))


class Transducer(rf.Module):
    """A prediction network and a joint network, with their `loss` and their `search`. The encoder is the caller's.

    A config whose `train_step` calls it needs no `forward_step` for a search.

    Args:
        encoder_dim: The encoder's features.
        vocab_dim: The labels.
        prediction: The prediction network: a class that takes the classes, `prediction_dim` and `dropout`, a dict for
            such a class, or a module.
        prediction_dim: The features of its output.
        joint: The joint network, likewise.
        joint_dim: Its `hidden_dim`.
        dropout: The dropout rate in the prediction network.
        blank_index: The label of `vocab_dim` that serves as the blank. By default it is one more class, the last.
        monotonic: Each frame emits exactly one label or blank. RASR's searches need that.

    Example:
        >>> batch, time, features = rf.Dim(1, name="batch"), rf.Dim(6, name="time"), rf.Dim(4, name="features")
        >>> vocab, length = rf.Dim(3, name="vocab"), rf.Dim(2, name="length")
        >>> transducer = rf.Transducer(features, vocab, prediction_dim=8, joint_dim=8)
        >>> frames = rf.ones([batch, time, features])
        >>> targets = rf.convert_to_tensor([[2, 0]], dims=[batch, length], sparse_dim=vocab)
        >>> transducer.loss(frames, in_spatial_dim=time, targets=targets, targets_spatial_dim=length).batch_shape
        (1,)
        >>> transducer.search(frames, in_spatial_dim=time, beam_size=2).scores.batch_shape
        (1, 2)
    """

    def __init__(
        self,
        encoder_dim: rf.Dim,
        vocab_dim: rf.Dim,
        *,
        prediction: Part = LstmPredictionNetwork,
        prediction_dim: rf.Dim | int = 256,
        joint: Part = JointNetwork,
        joint_dim: rf.Dim | int = 256,
        dropout: float = 0.1,
        blank_index: int | None = None,
        monotonic: bool = False,
    ) -> None:
        super().__init__()
        size = static_size(vocab_dim, "vocab_dim")
        if blank_index is not None and not -size <= blank_index < size:
            hint = "Leave it out to make the blank one more class."
            raise UserError(f"'blank_index' is {blank_index}, which is no label of {vocab_dim}.", hint)
        self.vocab_dim, self.monotonic = vocab_dim, monotonic
        self.class_dim = vocab_dim + 1 if blank_index is None else vocab_dim
        self.blank_index = size if blank_index is None else blank_index % size
        prediction_dim = as_dim(prediction_dim, "prediction_dim")
        self.prediction = build("prediction", prediction, self.class_dim, prediction_dim, dropout=dropout)
        self.joint = build("joint", joint, encoder_dim, self.prediction.out_dim, self.class_dim, hidden_dim=joint_dim)

    def __call__(
        self, encoder: rf.Tensor, *, targets: rf.Tensor, targets_spatial_dim: rf.Dim
    ) -> tuple[rf.Tensor, rf.Dim]:
        """The logits for each frame and each number of labels so far, and the dim of those numbers."""
        if (calls := _calls.get()) is not None:
            time = next((dim for dim in encoder.dims if dim not in targets.dims and dim.size is None), encoder.dims[1])
            calls.append((self, encoder, time))
        labels, [places] = rf.pad(
            rf.set_sparse_dim(targets, self.class_dim),
            axes=[targets_spatial_dim],
            padding=[(1, 0)],
            value=self.blank_index,
        )
        state = self.prediction.default_initial_state(batch_dims=targets.remaining_dims(targets_spatial_dim))
        outputs, _ = self._predict(labels, state, places)
        return self.joint(self.joint.encoder_projection(encoder), outputs), places

    def loss(
        self, encoder: rf.Tensor, *, in_spatial_dim: rf.Dim, targets: rf.Tensor, targets_spatial_dim: rf.Dim
    ) -> rf.Tensor:
        """Minus the log probability of each of the `targets`, by `rnnt_loss`."""
        logits, places = self(encoder, targets=targets, targets_spatial_dim=targets_spatial_dim)
        return rf.rnnt_loss(
            logits=logits,
            targets=targets,
            input_spatial_dim=in_spatial_dim,
            targets_spatial_dim=targets_spatial_dim,
            label_position_dim=places,
            blank_index=self.blank_index,
            monotonic=self.monotonic,
        )

    def search(self, encoder: rf.Tensor, *, in_spatial_dim: rf.Dim, **options: Any) -> TransducerResult:
        """`transducer_search`, with its `options`, such as `beam_size`, `max_labels_per_frame` and `lm`."""
        frames = self.joint.encoder_projection(encoder)
        batch_dims = frames.remaining_dims([in_spatial_dim, self.joint.hidden_dim])
        return transducer_search(
            frames,
            in_spatial_dim=in_spatial_dim,
            prediction=self._predict,
            initial_state=self.prediction.default_initial_state(batch_dims=batch_dims),
            joint=self.joint,
            class_dim=self.class_dim,
            blank_index=self.blank_index,
            monotonic=self.monotonic,
            target_dim=self.vocab_dim,
            **options,
        )

    def _predict(
        self, labels: rf.Tensor, state: Any, spatial_dim: rf.Dim = rf.single_step_dim
    ) -> tuple[rf.Tensor, Any]:
        outputs, state = self.prediction(labels, spatial_dim=spatial_dim, state=state)
        return self.joint.prediction_projection(outputs), state
