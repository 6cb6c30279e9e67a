"""Search with an rf model that has no `forward_step`, on what its `train_step` computes before the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.decoding.words import WordOptions, refuse_word_keys
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.frontend.backend import current
from returnn_tf.frontend.lowering.places import Entry
from returnn_tf.frontend.lowering.steps import RULES
from returnn_tf.frontend.modules.ctc import search_classes
from returnn_tf.frontend.modules.search import SearchResult
from returnn_tf.frontend.modules.transducer import Transducer, calls_noted
from returnn_tf.frontend.modules.transducer_search import TransducerResult
from returnn_tf.frontend.run_context import RunCtx, running
from returnn_tf.network import SEARCH, Graph, resolve
from returnn_tf.tensor import Dim, batch_dim

__all__ = ["ctc_graph_with_lm", "trains_transducer", "transducer_graph"]


def trains_transducer(model: ModelRuntime) -> bool:
    """Whether the model has an `rf.Transducer` and a `train_step`, but does not say how to search."""
    settings, modules = model.config.settings, model.module.modules() if model.module is not None else ()
    has_transducer = any(isinstance(each, Transducer) for each in modules)
    return has_transducer and bool(settings.train_step) and not settings.forward_step


def transducer_graph(model: ModelRuntime) -> Graph:
    """The search of the last `rf.Transducer` that `train_step` calls, on the frames of that call."""
    refuse_word_keys(model.config.settings)
    extern_data, used = model.extern_data, list[Dim]()

    def search() -> TransducerResult:
        if not calls:
            hint = "Call its 'loss' there, or its 'search' in a 'forward_step'."
            raise UserError("it does not call the model's rf.Transducer.", hint, "train_step")
        transducer, encoder, time = calls[-1]
        used.append(transducer.vocab_dim)
        return transducer.search(encoder, in_spatial_dim=time)

    with calls_noted() as calls:
        graph = _graph_after_train_step(model, search)
    keys = [key for key in (extern_data.default_target, *extern_data) if key in extern_data]
    target = next((key for key in keys if extern_data[key].sparse_dim in used), extern_data.default_target)
    graph.ctc_targets = {"output": target}
    return graph


def ctc_graph_with_lm(model: ModelRuntime, plain: Graph) -> Graph:
    """`plain` searches the CTC output of `train_step` as a layer dict. A language model needs that search in rf."""
    node = plain.refs["output"].node
    options = {name: node.options[name] for name in ("blank_index", "label_loop", "labels_skip_blank", "input_type")}

    def search() -> SearchResult:
        layers: Any = current()
        logits = layers.tensor(Entry(node.given["from"], layers.top))  # Each trace names its layers alike.
        time, classes = sorted(logits.remaining_dims(batch_dim), key=lambda dim: dim.size is not None)
        return search_classes(logits, WordOptions(), vocab=None, axis=time, class_dim=classes, **options)

    graph = _graph_after_train_step(model, search)
    graph.ctc_targets = plain.ctc_targets
    return graph


def _graph_after_train_step(model: ModelRuntime, search: Callable[[], Any]) -> Graph:
    """The outputs "output" and "scores" of `search`, which is called after `train_step`, and only what they need."""
    train_step, first_key = model.config.settings.train_step, model.extern_data.default_input

    def forward_step(*, model: rf.Module, extern_data: rf.TensorDict) -> None:
        context, layers = rf.get_run_ctx(), current()
        if first_key in extern_data:  # The first key that is read gives the batch its size, and no target must.
            layers.entry(extern_data[first_key])  # type: ignore[attr-defined]
        with running(RunCtx(stage="train_step", epoch=context.epoch)):
            train_step(model=model, extern_data=extern_data)
        layers.top.effects.clear()  # type: ignore[attr-defined]  # Its checks may be about the targets.
        found, context.expected_outputs = search(), None
        found.labels.mark_as_default_output()
        found.scores.mark_as_output("scores")

    with model.config.temporarily(forward_step=forward_step):
        entries = lowered(model.config, model.resolve(SEARCH, [])).as_net_dict()
    graph = resolve(entries, model.extern_data, SEARCH, ["output", "scores"])
    del graph.refs["scores"]  # They count as a part of "output".
    graph.rules, graph.has_named_layers = RULES, False
    return graph
