"""A decoder that RASR drives step by step: its variables, its ops and collections, and their description as JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.log import log
from returnn_tf.export.rasr.names import input_names
from returnn_tf.export.rasr.networks import results_of
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.export.rasr.variables import Assignment, assignments, writable
from returnn_tf.export.stepping import END_FLAG, LENGTH, LIMIT, STEP, DecoderStepper
from returnn_tf.export.stepping.building import templates_of
from returnn_tf.network import Graph
from returnn_tf.network.stepper import State
from returnn_tf.tensor import RunContext, feed_spec

__all__ = ["add_decoder"]


def add_decoder(
    network: Graph, batch: Mapping[str, tf.Tensor], run: Callable[[], RunContext], options: GraphOptions
) -> dict[str, Any]:
    """Fill the default graph with a `DecoderStepper` whose context and state lie in variables. Returns the JSON."""
    assert options.decoder
    stepper = DecoderStepper(
        network,
        options.decoder,
        run,
        weights_in_context=True,
        encoder_outputs=lambda context, encoder: results_of(network, context, encoder, with_losses=False),
    )
    if stepper.rules.lost:
        log.warning("the caller of a step-by-step graph does the search, without %s.", ", ".join(stepper.rules.lost))
    io = _Variables()
    context = {name: io.add(_base_name(name), like).value() for name, like in stepper.context_spec.items()}
    state = {name: io.add(name, like).value() for name, like in stepper.state_spec.items()}
    rows = tf.TensorSpec([None], tf.int32)
    labels = [io.add(f"stochastic_var_choice_{choice.name}", rows).value() for choice in stepper.choices]

    encode = _add_encoder(stepper, batch, io)
    with tf.name_scope("network/accept"):
        accepted = stepper.accept(context, state, labels)
    with tf.name_scope("network/score"):
        scores, scored = stepper.score(context, state, labels)
    update = assignments("rec_step_by_step_update_op", io.set(accepted))
    _collect(encode_ops=[encode], update_ops=[update], global_vars=[io["i"]])
    _collect(_RETURNN_state_vars=[io[name] for name in state])
    tf.group(update, name="post_control_dependencies")
    choices = _add_choices(stepper, scores, scored, io, options.update_i)
    return {
        "inputs": _describe_inputs(network, set(stepper.input_spec)),
        "init_op": encode.name,
        "update_op": update.name,
        "state_vars": {name: _describe(variable) for name, variable in io.items()},
        "hypothesis_vars": list(state),
        "stochastic_var_order": list(choices),
        "stochastic_vars": choices,
        "search": {
            "max_steps_var": LIMIT if LIMIT in io else None,
            "end_flag_var": END_FLAG if END_FLAG in io else None,
            "length_var": LENGTH if LENGTH in io else None,
            "length_exponent": stepper.rules.length_exponent,
            "by_longest": stepper.rules.by_longest,
            "include_eos": stepper.rules.include_eos,
            "not_expressed": list(stepper.rules.lost),
        },
    }


class _Variables(dict[str, tf.Variable]):
    def add(self, name: str, like: tf.TensorSpec) -> tf.Variable:
        self[name] = writable(f"IO/{name}", like)
        return self[name]

    def set(self, values: Mapping[str, tf.Tensor]) -> list[Assignment]:
        return [(self[name], value) for name, value in values.items()]


def _base_name(name: str) -> str:
    """The variable for an entry of the context."""
    return name.replace("context_", "base_value_")


def _add_encoder(stepper: DecoderStepper, batch: Mapping[str, tf.Tensor], io: _Variables) -> tf.Operation:
    """Name the encoder's outputs, and return the op that sets the context and the first state."""
    with tf.name_scope("network"):
        context, state, outputs = stepper.encode(batch)
    for name, x in outputs.items():
        tf.identity(x, name)
    io.add("i", tf.TensorSpec([], tf.int32))
    if LIMIT in context:
        io.add(LIMIT, tf.TensorSpec([None], tf.int32))
    first = state | {_base_name(name): x for name, x in context.items()} | {"i": tf.constant(0)}
    return assignments("rec_step_by_step_init_op", io.set(first))


def _add_choices(
    stepper: DecoderStepper, log_probs: list[tf.Tensor], changes: State, io: _Variables, update_i: bool
) -> dict[str, Any]:
    """The op that scores the last choice also stores the new state. `i` is only there for decoders that write it."""
    described = {}
    for choice, x in zip(stepper.choices, log_probs, strict=True):
        scores_name, labels_name = (f"stochastic_var_{kind}_{choice.name}" for kind in ("scores", "choice"))
        scores = [(io.add(scores_name, tf.TensorSpec([None, x.shape[-1]])), x)]
        score = decode = assignments("rec_step_by_step_scores_op", scores)
        if choice is stepper.choices[-1]:
            counter = {"i": tf.reduce_max(changes[STEP])} if update_i else {}
            decode = assignments("rec_step_by_step_decode_op", scores + io.set(changes | counter))
        _collect(decode_ops=[decode], decoder_input_vars=[io[labels_name]], decoder_output_vars=[io[scores_name]])
        described[choice.name] = {
            "calc_scores_op": score.name,
            "decode_op": decode.name,
            "scores_state_var": scores_name,
            "choice_state_var": labels_name,
            "beam_size": choice.beam_size,
            "scale": choice.scale,
        }
    return described


def _collect(**collections: list[Any]) -> None:
    for key, entries in collections.items():
        tf.compat.v1.get_collection_ref(key).extend(entries)


def _describe(variable: tf.Variable) -> dict[str, Any]:
    proto = variable.to_proto()
    return {
        "var_op": variable.op.name,
        "shape": variable.shape.as_list() if variable.shape.rank is not None else None,
        "dtype": variable.dtype.name,
        "initial_value": proto.initial_value_name,
        "initializer": proto.initializer_name,
        "snapshot": proto.snapshot_name,
    }


def _describe_inputs(network: Graph, needed: set[str]) -> dict[str, Any]:
    described = {}
    for key, template in templates_of(network).items():
        if needed.intersection(feed_spec({key: template})):
            tensor, *lengths = (f"{name}:0" for name in input_names({key: template}).values())
            described[key] = {"tensor": tensor, "lengths": lengths, "shape": template.shape, "dtype": template.dtype}
    return described
