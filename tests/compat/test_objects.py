import numpy as np
import pytest
from nets import assert_close, sequences

from returnn_tf.base import UserError
from returnn_tf.base.config import global_config
from returnn_tf.check import check_config
from returnn_tf.engine import summarize

BATCH = sequences()


def test_data_tells_its_axes_in_any_layout(load):
    values = load("""
        from TFUtil import Data, DimensionTag
        time = DimensionTag(kind=DimensionTag.Types.Spatial, description="time")
        x = Data("x", shape=(None, 3, 5), same_dim_tags_as={"t": time}).copy_as_time_major()
        labels = Data(name="labels", sparse=True, dim=7)
        wider = x.copy_template()
        wider.dim = 6
        is_tag = isinstance(x.get_dim_tag(2), DimensionTag)
    """).typed_dict
    x, labels = values["x"], values["labels"]
    assert (x.time_dim_axis, x.batch_dim_axis, x.feature_dim_axis, x.time_dim_axis_excluding_batch) == (0, 1, 3, 0)
    assert (x.shape, x.batch_shape, x.ndim, x.batch_ndim, x.dim) == ((None, 3, 5), (None, None, 3, 5), 3, 4, 5)
    assert (x.is_time_major, x.is_batch_major, x.sparse, x.dtype) == (True, False, False, "float32")
    assert (x.get_time_dim_tag(), values["is_tag"]) == (values["time"], True)
    assert (x.get_axes_from_description("static"), x.get_spatial_batch_axes()) == ([2, 3], [0, 2])
    assert x.copy_as_batch_feature_major().batch_shape == (None, 5, None, 3)
    assert x.copy_as_bt_or_tb_major().is_time_major
    assert x.copy_template_excluding_time_dim().copy_template_adding_time_dim(time_dim_axis=1).time_dim_axis == 1
    assert x.copy_add_spatial_dim().copy_add_feature_dim().shape == (None, 3, 1, 5, 1)
    assert type(x)(**x.get_kwargs()).batch_shape == x.batch_shape
    assert values["wider"].shape == (None, 3, 6)
    assert (labels.batch_shape_dense, labels.dtype, labels.feature_dim_axis) == ((None, None, 7), "int32", None)


def test_masks_and_lengths_of_a_time_major_source(build):
    net = build(
        """
        import tensorflow as tf
        def means(source, **_):
            x = source(0, as_data=True, auto_convert=False)
            assert x.is_time_major
            sums = [
                tf.reduce_sum(x.placeholder * tf.to_float(x.get_sequence_mask())[..., None], 0),
                tf.reduce_sum(x.placeholder * tf.to_float(x.get_sequence_mask_broadcast()), 0),
                tf.reduce_sum(x.copy_masked(0).get_placeholder_as_batch_major(), 1),
            ]
            time = x.get_time_dim_tag()
            lengths = [x.size_placeholder[0], time.dyn_size, time.dyn_size_ext.placeholder]
            return tf.stack([a / tf.to_float(b)[:, None] for a, b in zip(sums, lengths)], 1)
        network = {
            "turned": {"class": "reinterpret_data", "enforce_time_major": True},
            "output": {"class": "eval", "from": "turned", "eval": means, "out_type": {"shape": (3, 4)}},
        }
        """
    )
    assert_close(net(BATCH, padding=9).output, [np.tile(s["data"].mean(0), (3, 1)) for s in BATCH])


@pytest.mark.parametrize(
    "described",
    [
        "Data('half', dim=4, size_placeholder={0: halved(x)})",
        "x.copy_template_replace_dim(1, None, halved(x))",
        "x.copy_template_replace_dim_tag(1, DimensionTag(description='half', dyn_size=halved(x)))",
        "Tensor('half', [batch_dim, x.get_time_dim_tag().ceildiv_right(2), x.dims[2]], 'float32')",
    ],
)
def test_an_out_type_function_gives_new_lengths(build, described):
    net = build(f"""
        from returnn.tensor import Tensor, batch_dim
        from TFUtil import Data, DimensionTag
        def halved(x):
            return (x.get_sequence_lengths() + 1) // 2
        def describe(sources, step, **_):
            x = sources[0].output
            return {described}
        code = "source(0, auto_convert=False)[:, ::step]"
        network = {{
            "half": {{"class": "eval", "eval": code, "eval_locals": {{"step": 2}}, "out_type": describe}},
            "output": {{"class": "reduce", "mode": "sum", "axis": "T", "from": "half"}},
        }}
    """)
    assert_close(net(BATCH, padding=9).output, [s["data"][::2].sum(0) for s in BATCH])


def test_lengths_pass_their_dim_on(build):
    net = build("""
        from TFUtil import Data
        def describe(sources, **_):
            return Data("labels", sparse=True, dim=4, size_placeholder={0: sources[1].output.get_sequence_lengths()})
        code = "tf.argmax(source(1, auto_convert=False), 2, output_type=tf.int32)"
        network = {"output": {"class": "eval", "from": ["data:classes", "data"], "eval": code, "out_type": describe}}
    """)
    assert net.network["output"].time_dim is net.extern_data["data"].time_dim
    assert_close(net(BATCH).output, [s["data"].argmax(1) for s in BATCH])


def test_a_source_as_a_layer_has_its_logits_and_its_last_state(build):
    net = build(
        """
        import tensorflow as tf
        def gathered(source, **_):
            probs, lstm = source(0, as_layer=True), source(1, as_layer=True)
            logits = probs.output.with_values(probs.output_before_activation.get_logits())
            last = [lstm.rec_vars_outputs["state"].h, lstm.get_last_hidden_state(key="h")]
            return tf.stack([logits.get_placeholder_as_batch_major()[:, 0], *last], 1)
        network = {
            "probs": {"class": "activation", "activation": "softmax"},
            "lstm": {"class": "rec", "unit": "nativelstm2", "n_out": 4},
            "output": {"class": "eval", "from": ["probs", "lstm"], "eval": gathered, "out_type": {"shape": (3, 4)}},
        }
        """,
        outputs=["output", "lstm"],
    )
    outputs = net(BATCH).outputs
    wanted = [np.stack([s["data"][0], y[-1], y[-1]]) for s, y in zip(BATCH, outputs["lstm"], strict=True)]
    assert_close(outputs["output"], wanted)


@pytest.mark.parametrize("move_out", [True, False])
def test_code_in_a_loop_reads_the_step_and_the_network_around_it(build, move_out):
    net = build(
        f"optimize_move_layers_out = {move_out}",
        """
        import tensorflow as tf
        def code(self, source, **_):
            net = self.network
            speaker = net.parent_net.get_layer("doubled").output.placeholder[:, :1]
            steps = tf.to_float(net.get_rec_step_index())
            if not net.have_rec_step_info():
                speaker, steps = speaker[:, None], steps[:, None]
            return source(0) * steps + speaker + net.extern_data.data["classes"].dim
        network = {
            "doubled": {"class": "eval", "from": "data:speaker", "eval": "2 * source(0)"},
            "output": {
                "class": "rec",
                "depends_on": ["doubled"],
                "unit": {"output": {"class": "eval", "from": "data:source", "eval": code}},
            },
        }
        """,
    )
    wanted = [s["data"] * np.arange(len(s["data"]))[:, None] + 2 * s["speaker"][0] + 3 for s in BATCH]
    assert_close(net(BATCH).output, wanted)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("self.network.get_layer('later').output.placeholder", "(?s)'later', which has not been built.*depends_on"),
        ("self.network.extern_data.data['speaker'].placeholder", "(?s)'data:speaker', which no layer does.*depends_on"),
        ("self.network.get_fetches_dict()", "does not offer TFNetwork.get_fetches_dict"),
        ("self.saveable_param_replace", "does not offer 'saveable_param_replace' of a layer"),
        ("source(0)[0]", r"(?s)gives the shape \(None, 4\).*out_type"),
        ("were_bc(source(0))", "(?s)unknown name 'were_bc'.*where_bc"),
    ],
)
def test_mistakes_in_code_name_the_layer(build, code, message):
    with pytest.raises(UserError, match=message) as caught:
        build(f"network = {{'output': {{'class': 'eval', 'eval': {code!r}}}}}")
    assert "layer 'output'" in str(caught.value)


SEARCH = """
    import tensorflow as tf
    from TFUtil import tile_transposed, where_bc

    def combine(layer, scores_in, scores_base, batch_dim, base_beam_in, end_flags, t, **_):
        '''Forbids a repeated label, adds a bonus that is the sequence's own, and ends before its input does.'''
        previous = tf.reshape(layer.explicit_search_sources[0].output.placeholder, [batch_dim, -1])[:, :base_beam_in]
        encoder = layer.network.parent_net.get_layer("data:data").output
        labels = tf.range(layer.output.dim)
        is_last = t + 1 >= encoder.get_sequence_lengths()[:, None, None]
        allowed = tf.where(is_last, labels == 0, (labels > 0) & (labels != previous[..., None]))
        scores = tf.where(allowed, scores_in + encoder.placeholder[:, :1, :3], -float("inf"))
        return scores_base + where_bc(end_flags, scores_in, scores)

    def scaled(source, **_):
        x = source(0, as_data=True)
        assert x.beam_size == 4 or not x.beam
        return x.placeholder[:, :3] * 2

    unit = {
        "embed": {"class": "linear", "from": "prev:output", "n_out": 3, "with_bias": False},
        "logits": {"class": "eval", "from": "embed", "eval": scaled},
        "output": {
            "class": "choice", "from": "logits", "input_type": "log_prob", "beam_size": 4, "target": "classes",
            "initial_output": 0, "length_normalization": False,
            "explicit_search_sources": ["prev:output"], "custom_score_combine": combine,
        },
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    network = {"output": {"class": "rec", "from": [], "unit": unit, "max_seq_len": "tf.to_int32(max_len_from('data'))"}}
"""


def test_custom_score_combine_against_all_paths(build):
    """Sequences end at different steps, so the search drops rows, also from what the function looks up."""
    net, batch = build(SEARCH, search=True), sequences((2, 6, 3, 5))
    result, table = net(batch), 2 * net.params["output/rec/embed/W"]
    for sequence, hypotheses, scores in zip(batch, result.output, result.scores["output"], strict=True):
        paths = [[1 + (first + n) % 2 for n in range(len(sequence["data"]) - 1)] for first in (0, 1)]
        totals = [(table[[0, *path], [*path, 0]] + sequence["data"][0][[*path, 0]]).sum() for path in paths]
        order = np.argsort(totals)[::-1]
        assert [list(each) for each in hypotheses[:2]] == [paths[n] for n in order]
        assert_close(scores[:2], np.take(totals, order))
        assert (scores[2:] < -1e20).all()


def test_hypotheses_can_carry_a_text_that_starts_empty(build):
    layers = """
        code = "source(0) + tf.gather(get_shared_vocab(['', 'a', 'b']), source(1))"
        text = {"shape": (), "dtype": "string"}
        unit["text"] = {"class": "eval", "from": ["prev:text", "output"], "eval": code, "out_type": text}
        unit["end"] = {"class": "eval", "from": "text", "eval": "tf.strings.regex_full_match(source(0), 'aba')"}
        unit["output"]["explicit_search_sources"].append("prev:text")
        unit["logits"]["target"] = "left over from training"
        network["output"]["include_eos"] = True
    """
    hypotheses = build(SEARCH, layers, search=True)(sequences((6, 2))).output[0]
    assert sorted(list(each) for each in hypotheses[:2]) == [[1, 2, 1], [2, 1, 2, 1, 2, 0]]


def test_splitting_the_batch_gives_code_the_hypotheses_along_an_axis(build):
    layers = """
        code = "tf.reduce_logsumexp(source(0, auto_convert=False), axis=1)"
        network["scores"] = {"class": "choice_get_beam_scores", "from": "output"}
        network["split"] = {"class": "split_dims", "from": "scores", "axis": "B", "dims": (-1, 4)}
        network["total"] = {"class": "eval", "from": "split", "eval": code, "out_type": {"shape": ()}}
    """
    result = build(SEARCH, layers, search=True, outputs=["output", "total"])(sequences((2, 3)))
    assert_close(result.outputs["total"], list(np.logaddexp.reduce(result.scores["output"], 1)))


def test_a_watcher_of_a_choice_sees_its_scores(build):
    seen = """
        seen = []
        def watch(layer):
            values = [layer.search_scores_in, layer.search_scores_base, layer.search_scores_combined]
            values += [layer.search_choices.beam_scores, layer.network.get_rec_step_info().get_prev_end_flag()]
            return [tf.py_func(lambda *arrays: seen.append(arrays) or True, values, tf.bool)]
        unit["output"].update(custom_score_combine=None, control_dependencies_on_output=watch, beam_size=2)
        unit["logits"]["eval"] = "source(0)"
    """
    net = build(SEARCH, seen, search=True)
    net(sequences([3]))
    labels, base, combined, best, ended = global_config().typed_value("seen")[1]
    assert_close(combined, labels + base)
    assert_close(best[0], np.sort(combined.ravel())[::-1][:2])
    assert ended.shape == (2,)


def test_a_window_in_a_loop_may_count_its_current_frame_among_those_on_the_left(build):
    window = {"class": "window", "from": "data:source", "window_size": 2, "window_left": 2}
    found = build(f"network = {{'output': {{'class': 'rec', 'unit': {{'output': {window}}}}}}}")(BATCH).output
    assert_close(found, [np.stack([np.concatenate([np.zeros((1, 4)), s["data"][:-1]]), s["data"]], 1) for s in BATCH])


def test_old_code_gets_sources_as_they_were_with_the_features_last(build):
    net = build("""
        peak = "tf.squeeze(tf.argmax(source(0), axis=1, output_type=tf.int32), axis=1)"
        spread = "tf.stack([source(0)] * 3, 1)"
        network = {
            "energy": {"class": "slice", "axis": "F", "slice_end": 1},
            "weights": {"class": "softmax_over_spatial", "from": "energy"},
            "peak": {"class": "eval", "from": "weights", "eval": peak, "out_type": {"shape": (), "dtype": "float32"}},
            "output": {"class": "eval", "from": "peak", "eval": spread, "out_type": {"shape": (3,)}},
        }
    """)
    assert_close(net(BATCH).output, [np.full(3, s["data"][:, 0].argmax()) for s in BATCH])


def test_an_attention_window_may_follow_its_own_last_peak(build):
    """The shape of the weights is found although the start of their window depends on it."""
    net = build("""
        unit = {
            "peak": {"class": "reduce", "mode": "argmax", "axis": "T", "from": "prev:weights"},
            "start": {"class": "eval", "from": "peak", "eval": "tf.to_float(source(0))"},
            "weights": {
                "class": "softmax_over_spatial", "from": "base:energy", "window_start": "start", "window_size": 2,
            },
            "output": {"class": "copy", "from": "peak"},
        }
        network = {
            "energy": {"class": "reduce", "mode": "sum", "axis": "F"},
            "output": {"class": "rec", "unit": unit},
        }
    """)
    for sequence, peaks in zip(BATCH, net(BATCH).output, strict=True):
        energy = sequence["data"].sum(1)
        assert list(peaks) == [0, *(at + energy[at : at + 2].argmax() for at in peaks[:-1])]


def test_the_summary_takes_a_penalty_on_parameters_inside_a_loop(load):
    config = load("""
        unit = {"output": {"class": "linear", "from": ["prev:output", "data:source"], "n_out": 2, "L2": 0.1}}
        network = {"output": {"class": "rec", "unit": unit}}
    """)
    assert summarize(config).as_json()["params"] == {"output/rec/output/W": [6, 2], "output/rec/output/b": [2]}


def test_a_loss_passes_over_a_spare_axis_of_size_1(build):
    net = build("""
        network = {
            "split": {"class": "split_dims", "axis": "F", "dims": (1, 4)},
            "output": {"class": "softmax", "from": "split", "loss": "ce", "target": "frames"},
        }
    """)
    logits = np.concatenate([s["data"] for s in BATCH]) @ net.params["output/W"] + net.params["output/b"]
    wanted = np.logaddexp.reduce(logits, 1) - logits[range(14), np.concatenate([s["frames"] for s in BATCH])]
    assert_close(net(BATCH).losses["output"]["score"], wanted.sum())


def test_a_second_search_carries_state_along_the_labels_of_the_first(build):
    """Each step adds 1 at each label of the first search's hypothesis, so the sum tells the step and that length."""
    layers = """
        second = {
            "marks": {"class": "eval", "from": ["prev:marks", "base:ones"], "eval": "source(0) + source(1)"},
            "total": {"class": "reduce", "mode": "sum", "axis": "T", "from": "marks", "is_output_layer": True},
            "length": {"class": "reduce", "mode": "sum", "axis": "T", "from": "base:ones", "is_output_layer": True},
            "scores": {"class": "linear", "from": "total", "n_out": 3},
            "output": {"class": "choice", "from": "scores", "input_type": "logits", "beam_size": 4},
        }
        unit["output"]["custom_score_combine"] = None
        network["embedded"] = {"class": "linear", "from": "output", "n_out": 1}
        network["ones"] = {"class": "eval", "from": "embedded", "eval": "0 * source(0) + 1"}
        network["second"] = {"class": "rec", "from": "data", "unit": second}
    """
    outputs = build(SEARCH, layers, search=True, outputs=["second/total", "second/length"])(sequences((3, 4))).outputs
    totals, lengths = (np.stack(outputs[f"second/{name}"][1])[..., 0] for name in ("total", "length"))
    assert lengths.any()
    assert_close(totals, lengths * np.arange(1, 5))


def test_check_runs_the_searches_of_two_loops(load):
    config = load("""
        def decoder(beam_size):
            choice = {"class": "choice", "from": "probs", "beam_size": beam_size, "target": "frames"}
            unit = {"probs": {"class": "softmax", "from": "data:source", "target": "frames", "loss": "ce"}}
            return {"class": "rec", "unit": unit | {"output": choice}, "is_output_layer": True}
        network = {"first": decoder(3), "output": decoder(1)}
    """)
    assert "several loops search" in " ".join(str(check_config(config)).split())


@pytest.mark.parametrize("place", ["layers", "{'output': {'class': 'subnetwork', 'subnetwork': layers}}", "loop"])
def test_the_params_of_a_source(build, place):
    net = build(
        """
        import tensorflow as tf
        def weighted(self, source, **_):
            params = self.sources[0].params
            return 0 * source(0) + tf.reduce_sum(params["inner/W"]) + 2 * tf.reduce_sum(params["late/b"])
        inner = {name: {"class": "linear", "n_out": 2, "is_output_layer": True} for name in ("inner", "late")}
        layers = {
            "hidden": {"class": "subnetwork", "subnetwork": inner | {"output": {"class": "copy", "from": "inner"}}},
            "output": {"class": "eval", "from": "hidden", "eval": weighted, "loss": "as_is"},
            "reader": {"class": "copy", "from": "hidden/late", "loss": "as_is", "loss_scale": 0},
        }
        loop = {"output": {"class": "rec", "unit": layers, "optimize_move_layers_out": False}}
        """,
        f"network = {place}",
        gradients=True,
    )
    result = net(BATCH)
    weights, bias = (next(name for name in net.params if name.endswith(end)) for end in ("inner/W", "late/b"))
    assert_close(result.output[0], np.full((5, 2), net.params[weights].sum() + 2 * net.params[bias].sum()))
    assert_close(result.gradients[bias], np.full(2, 2 * 2 * (5 + 7 + 2)))
