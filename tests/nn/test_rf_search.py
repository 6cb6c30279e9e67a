"""A search traced from rf is fused as far as it can be, and finds what NumPy finds without kernels or a KV cache."""

from collections import Counter

import numpy as np
import pytest

import returnn_tf.frontend as rf
from returnn_tf import native_ops

FEATURES, VOCAB, BEAM = rf.Dim(4, name="features"), rf.Dim(6, name="vocab"), rf.Dim(3, name="beam")
FUSED = "ReturnnFusedStep"
native_only = pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")


@pytest.fixture(autouse=True)
def run_context():
    rf.init_forward_step_run_ctx()
    yield
    rf.reset_run_ctx()


def step_ops(graph):
    """How often each type of op occurs in the search's loop."""
    bodies = [each for each in graph.as_graph_def().library.function if "body" in each.signature.name]
    return Counter(node.op for body in bodies for node in body.node_def)


def checked_search(change=lambda logits, state: (logits, state), *, prompted=False, steps=5, **options):
    """The ops in the step of a search. With `prompted`, it starts from the state after a prompt of 0 or 3 labels."""
    rng = np.random.default_rng(1)
    rf.batch_dim.dyn_size_ext = rf.convert_to_tensor(np.int32(2), dims=[])
    time, prompt_dim = (rf.Dim(rf.convert_to_tensor(np.int32(each), dims=[rf.batch_dim])) for each in ([2, 5], [3, 0]))
    frames = rng.normal(size=[2, 5, 4]).astype("float32")
    frames[0, 2:] = np.nan
    source = rf.convert_to_tensor(frames, dims=[rf.batch_dim, time, FEATURES])
    prompt = rf.convert_to_tensor(np.int32([[4, 2, 3], [0] * 3]), dims=[rf.batch_dim, prompt_dim], sparse_dim=VOCAB)
    options = {"num_layers": 1, "num_heads": 4, "share_embedding": True} | options
    decoder = rf.TransformerDecoder(FEATURES, VOCAB, 8, **options)
    for parameter in decoder.parameters():
        parameter.assign(rng.normal(0, 0.5, parameter.batch_shape).astype("float32"))

    def search(source, prompt):
        encoder = decoder.transform_encoder(source, axis=time)
        first = decoder.default_initial_state(batch_dims=[rf.batch_dim])
        if prompted:
            _, first = decoder(prompt, spatial_dim=prompt_dim, state=first, encoder=encoder)

        def step(label, state):
            logits, new_state = decoder(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)
            bonus = rf.combine_bc(rf.where(state.pos >= steps - 3, 1.0, -np.inf), "+", rf.zeros([VOCAB]))
            logits, new_state = change(logits + rf.where(rf.range_over_dim(VOCAB) == 1, bonus, 0.0), new_state)
            return rf.log_softmax(logits, axis=VOCAB), new_state

        found = rf.beam_search(
            step,
            initial_state=first,
            batch_dims=[rf.batch_dim],
            vocab_dim=VOCAB,
            beam_size=BEAM,
            bos_label=0,
            eos_label=1,
            max_seq_len=steps,
            length_normalization_exponent=0.7,
        )
        dims = [rf.batch_dim, found.beam_dim]
        labels = found.labels.copy_masked(-1).copy_transpose([*dims, found.spatial_dim])
        return labels, found.scores.copy_transpose(dims)

    compiled = rf.compile(search, source, prompt, model=decoder)
    (labels, scores), (wanted_labels, wanted_scores) = compiled(source, prompt), search(source, prompt)
    assert labels.raw_tensor.tolist() == wanted_labels.raw_tensor.tolist()
    np.testing.assert_allclose(scores.raw_tensor, wanted_scores.raw_tensor, atol=1e-4, equal_nan=False)
    [body] = [layer["body"] for layer in compiled.net_dict.values() if layer["class"] == "beam_search"]
    return step_ops(compiled.graph) + Counter(layer["class"] for layer in body.values())


LLAMA = {
    "layer_opts": {"self_att": rf.RotaryPosCausalSelfAttention, "self_att_opts": {"num_kv_heads": 2}},
    "ff": rf.build_dict(rf.FeedForwardGated, ff_dim=6),
    "norm": rf.RMSNorm,
}


@native_only
@pytest.mark.parametrize("options", [{"num_layers": 2, "steps": 34}, LLAMA | {"prompted": True}])
def test_all_blocks_of_a_transformer_are_one_op(options):
    """34 steps outgrow the first capacity of a KV cache."""
    ops = checked_search(**options)
    assert {name: count for name, count in ops.items() if name.startswith("Returnn")} == {
        FUSED: 1,
        "ReturnnPruneBeam": 1,
    }
    assert not ops["Einsum"] and not ops["Pad"] and not ops["read_kv_cache"]


def test_grouped_rotary_attention_after_a_prompt_on_the_fallbacks():
    with native_ops.twins_only():
        ops = checked_search(prompted=True, **LLAMA)
    assert ops["cached_attention"] and not any(name.startswith("Returnn") for name in ops)


def test_relative_positions_after_a_prompt_keep_the_kv_cache():
    assert checked_search(prompted=True, layer_opts={"self_att": rf.RelPosCausalSelfAttention})["cached_attention"]


class NormedQueries(rf.RotaryPosCausalSelfAttention):
    def forward_qkv(self, source):
        q, k, v = super().forward_qkv(source)
        return rf.normalize(q, axis=self.key_dim_per_head, epsilon=0.1), k, v


class OwnBlock(rf.Module):
    """It mixes what can be fused with what cannot, and reads `hidden` from a branch."""

    def __init__(self, out_dim, **_):
        self.up, self.gate, self.down = (rf.Linear(out_dim, out_dim) for _ in range(3))
        self.scale = rf.Parameter([out_dim])

    def __call__(self, x):
        hidden = rf.gelu(self.up(x)) * rf.sigmoid(self.gate(x))
        waves = rf.cond(rf.reduce_sum(self.scale, axis=self.scale.dims) < 99, lambda: rf.sin(hidden), lambda: hidden)
        return self.down(waves + hidden) * self.scale * 0.5


def test_own_modules_are_fused_as_far_as_they_can_be():
    ops = checked_search(ff=OwnBlock, layer_opts={"self_att": NormedQueries, "self_att_opts": {"num_kv_heads": 1}})
    assert ops["cached_attention"] and ops[FUSED] == 3 * native_ops.is_set_up()


def test_a_step_that_compares_hypotheses_sees_all_of_them():
    def centred(logits, state):
        is_first = state.pos == 1  # Later, those that only fill up the beam have no defined state.
        return logits - rf.combine_bc(
            rf.cast(is_first, "float32"), "*", rf.reduce_mean(rf.tanh(logits), axis=BEAM)
        ), state

    checked_search(centred)


def test_a_step_can_read_the_keys_while_they_are_in_a_kv_cache():
    def read(logits, state):
        keys = state["0"].self_att.k_accum
        total = rf.reduce_sum(rf.sin(keys), axis=[dim for dim in keys.dims if dim not in logits.dims])
        return logits + rf.combine_bc(total, "*", rf.cast(rf.range_over_dim(VOCAB), "float32") * 0.1), state

    assert checked_search(read, prompted=True)["cached_attention"]


def test_a_step_can_change_the_values_in_its_state():
    def fade(logits, state):
        state["0"].self_att.v_accum *= 0.5
        return logits, state

    assert not checked_search(fade)["cached_attention"]


def test_nan_reaches_the_scores():
    def search(logits):
        rules = {"batch_dims": [], "vocab_dim": VOCAB, "beam_size": BEAM, "bos_label": 0, "eos_label": 1}

        def step(label, state):
            return rf.expand_dims(rf.log_softmax(logits, axis=VOCAB), label.dims), state

        return rf.beam_search(step, initial_state=None, max_seq_len=3, **rules).scores

    logits = rf.convert_to_tensor(np.float32([0, 1, np.nan, 0, 0, 0]), dims=[VOCAB])
    assert np.isnan(search(logits).raw_tensor[0]) and np.isnan(rf.compile(search, logits)(logits).raw_tensor[0])
