"""A loss, a search or a penalty counts wherever it stands: in sub-networks, loops, masks and extra networks."""

import itertools

import numpy as np
import pytest
from nets import EXTERN_DATA, Net, assert_close, sequences

from returnn_tf.base import UserError
from returnn_tf.network import ExternData, Mode, resolve

BATCH = sequences()
TAGGER = {"class": "softmax", "from": "data", "target": "frames", "loss": "ce"}


def linear(source="data", **options):
    return {"class": "linear", "from": source, "n_out": 2, **options}


def subnetwork(layers, source="data", **options):
    return {"class": "subnetwork", "from": source, "subnetwork": layers, **options}


def copy(source, **options):
    return {"class": "copy", "from": source, **options}


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def affine(net, scope, x):
    return x @ net.params[f"{scope}/W"] + net.params[f"{scope}/b"]


def cross_entropy(net, scope, sign=1):
    scores = [log_softmax(affine(net, scope, sign * each["data"])) for each in BATCH]
    return -sum(x[np.arange(len(x)), each["frames"]].sum() for x, each in zip(scores, BATCH, strict=True))


def loss_names(layers, mode=None, outputs=None):
    graph = resolve(layers, ExternData(EXTERN_DATA), mode or Mode(), outputs)
    return {node.loss_name for node in graph.nodes if node.loss_name}


ENCODER = subnetwork({"hidden": linear(), "output": linear("hidden"), "aux": TAGGER})


def test_the_loss_of_a_subnetwork_that_is_read_by_a_path():
    net = Net({"enc": ENCODER, "output": copy("enc/hidden")}, outputs=None)
    assert {name.rpartition("/")[0] for name in net.params} == {"enc/hidden", "enc/output", "enc/aux"}
    assert_close(net(BATCH).objective, cross_entropy(net, "enc/aux"))
    forward = Net({"enc": ENCODER, "output": copy("enc/hidden")}, losses=False)
    assert set(forward.params) == {"enc/hidden/W", "enc/hidden/b"}


LOOP = {"class": "rec", "from": "data", "unit": {"output": TAGGER | {"from": "data:source"}}}
MASK = {"mask": {"class": "compare", "from": "data:frames", "value": 1}}


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ({"enc": ENCODER, "output": copy("enc/output")}, {"enc/aux"}),
        ({"enc": ENCODER, "output": linear(reuse_params="enc/hidden")}, {"enc/aux"}),
        ({"enc": ENCODER, "output": subnetwork({"output": copy("base:enc/hidden")})}, {"enc/aux"}),
        ({"a": subnetwork({"b": ENCODER, "tags": TAGGER}), "output": copy("a/b/hidden")}, {"a/tags", "a/b/aux"}),
        ({"a": subnetwork({"output": LOOP, "x": linear()}), "output": copy("a/x")}, {"a/output/output"}),
        ({"output": LOOP | {"unit": {"enc": ENCODER, "output": copy("enc/hidden")}}}, {"output/enc/aux"}),
        (MASK | {"output": {"class": "masked_computation", "mask": "mask", "unit": ENCODER}}, {"output/unit/aux"}),
        ({"output": linear(), "extra:output": LOOP}, {"output/output"}),
        ({"output": LOOP, "extra.b:output": LOOP}, {"output/output", "extra.b:output/output"}),
        ({"output": linear(), "extra.b:output": ENCODER}, {"output/aux"}),
        ({"enc": ENCODER, "output": copy(["enc", "extra.b:enc"])}, {"enc/aux"}),
        ({"output": subnetwork({"output": linear(), "extra.b:output": LOOP})}, {"output/output/output"}),
    ],
)
def test_no_loss_is_dropped(layers, names):
    assert loss_names(layers) == names
    assert loss_names(layers, outputs=["output"]) == names


def test_a_loss_in_a_branch_is_refused():
    branches = {"true_layer": ENCODER, "false_layer": linear()}
    with pytest.raises(UserError, match="'output/true_layer/aux' is in a branch"):
        Net({"output": {"class": "cond", "from": [], "condition": {"class": "train_flag"}, **branches}})


def test_an_extra_network_shares_the_parameters_and_prefers_its_own_layers():
    layers = {
        "input": copy("data"),
        "extra.b:input": {"class": "eval", "from": "data", "eval": "-source(0)"},
        "output": LOOP | {"from": "input", "L2": 0.5},
        "extra.b:output": LOOP | {"from": "input", "L2": 0.25},
    }
    net = Net(layers, outputs=None)
    assert set(net.params) == {"output/rec/output/W", "output/rec/output/b"}
    result, scope = net(BATCH), "output/rec/output"
    wanted = {"output/output": cross_entropy(net, scope), "extra.b:output/output": cross_entropy(net, scope, -1)}
    assert_close({name: loss["score"] for name, loss in result.losses.items()}, wanted)
    assert_close(result.objective, sum(wanted.values()) + 0.75 * sum((p**2).sum() for p in net.params.values()))


@pytest.mark.parametrize(("name", "times"), [("extra.b:enc", 1), ("extra.b:enc/tags", 2)])
def test_the_terms_in_a_repeated_subnetwork(name, times):
    encoder = subnetwork({"tags": TAGGER | {"L2": 0.5}, "output": copy("tags")})
    net = Net({"enc": encoder, "output": copy(["enc", name])})
    once = cross_entropy(net, "enc/tags") + 0.5 * sum((p**2).sum() for p in net.params.values())
    assert_close(net(BATCH).objective, times * once)
    assert loss_names({"enc": encoder, "output": copy(name)}) == {"enc/tags"}


@pytest.mark.parametrize(("name", "times"), [("extra.b:enc", 2), ("extra.b:enc/output", 1)])
def test_the_penalty_of_a_repeated_subnetwork_counts_again_if_it_is_read_itself(name, times):
    net = Net({"enc": subnetwork({"output": linear()}, L2=0.5), "output": copy(["enc", name])})
    assert_close(net(BATCH).objective, times * 0.5 * sum((p**2).sum() for p in net.params.values()))


@pytest.mark.parametrize("outputs", [None, ["output"]])
@pytest.mark.parametrize("mode", [Mode(losses=False), Mode(search=True)])
def test_inference_needs_no_parameters_for_the_loss_of_a_subnetwork_in_a_loop(mode, outputs):
    layers = {"output": LOOP | {"unit": {"enc": ENCODER, "output": copy("enc")}}}
    paths = {node.path for node in resolve(layers, ExternData(EXTERN_DATA), mode, outputs).nodes}
    assert "output/enc/hidden" in paths
    assert "output/enc/aux" not in paths


def test_a_layer_of_an_extra_network_keeps_the_names_of_its_parameters():
    layers = {"table": {"class": "variable", "shape": (2,)}, "output": copy(["table", "extra.search:table"])}
    assert set(Net(layers).params) == {"table/table"}


def decoder(**probs):
    """Its labels do not depend on earlier ones, so each step has the same distribution. Label 0 ends a free search."""
    unit = {
        "probs": {"class": "softmax", "from": "base:data:speaker", "target": "classes", **probs},
        "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    unit["output"]["length_normalization"] = False
    return {"class": "rec", "from": [], "target": "classes", "max_seq_len": 9, "unit": unit}


@pytest.mark.parametrize("prefix", ["extra.search", "extra.search1", "extra.a.search_b"])
def test_a_search_beside_training_takes_a_step_for_each_label(prefix):
    net = Net({"dec": decoder(), "output": {"class": "decide", "from": f"{prefix}:dec"}})
    best = [affine(net, "dec/rec/probs", each["speaker"]).argmax() for each in BATCH]
    assert_close(net(BATCH).output, [np.full(len(each["classes"]), it) for each, it in zip(BATCH, best, strict=True)])


def test_only_the_name_says_whether_an_extra_network_searches():
    net = Net({"dec": decoder(), "output": copy("extra.forced:dec")}, search=True, losses=True)
    assert_close(net(BATCH).output, [each["classes"] for each in BATCH])


def test_a_loss_in_a_search_beside_training_sums_over_the_hypotheses_of_each_step():
    layers = {"dec": decoder(loss="ce"), "output": copy("extra.search:dec")}
    layers["dec"]["unit"] |= {"embed": linear("prev:output")}
    layers["dec"]["unit"]["probs"]["from"] = "embed"
    net, wanted = Net(layers), 0
    table = log_softmax(affine(net, "dec/rec/probs", affine(net, "dec/rec/embed", np.eye(3))))
    for sequence in BATCH:
        beam = [(0.0, 0)]  # The score and the last label of each hypothesis. The first step has it twice.
        for label in sequence["classes"]:
            wanted -= sum(table[last, label] for _, last in (beam * 2)[:2])
            longer = [(score + table[last, new], new) for (score, last), new in itertools.product(beam, range(3))]
            beam = sorted(longer, reverse=True)[:2]
    assert_close(net(BATCH).losses["dec/probs"]["score"], wanted)
    layers["dec"]["unit"]["probs"]["loss_only_on_non_search"] = True
    assert loss_names(layers) == set()


@pytest.mark.parametrize("labels", ["prev:output", "output"])
def test_a_target_from_a_search_is_that_of_the_same_hypothesis(labels):
    """The layer is its target plus 1, so each hypothesis has the squared error 1 in each step."""
    layers = {"dec": decoder(), "output": copy("extra.search:dec")}
    layers["dec"]["unit"] |= {
        "embed": linear("prev:output"),
        "teacher": linear(labels),
        "student": {"class": "eval", "from": "teacher", "eval": "source(0) + 1", "target": "teacher", "loss": "mse"},
    }
    layers["dec"]["unit"]["probs"]["from"] = "embed"
    layers["dec"]["unit"]["student"]["collocate_with"] = "output"
    batch = sequences((12, 9, 4))
    assert_close(Net(layers)(batch).objective, 2 * sum(len(each["classes"]) for each in batch))


def test_a_loop_takes_its_length_from_a_target_in_its_unit():
    loop = {key: value for key, value in decoder(loss="ce").items() if key != "target"}
    assert_close(Net({"output": loop})(BATCH).output, [each["classes"] for each in BATCH])


def test_an_output_that_is_only_for_search_is_not_trained():
    layers = {"tags": TAGGER, "output": linear("tags", only_on_search=True)}
    assert set(Net(layers, outputs=None).params) == {"tags/W", "tags/b"}
    assert "output" in resolve(layers, ExternData(EXTERN_DATA), Mode(losses=False, search=True)).refs
    with pytest.raises(UserError, match="no layer for this task"):
        Net({"output": layers["output"]}, outputs=None)


def test_each_layer_that_shares_a_scope_adds_its_own_penalty():
    net = Net({"a": linear(n_out=4, L2=0.5), "output": linear("a", n_out=4, name_scope="a", L2=0.25)})
    assert_close(net(BATCH).objective, 0.75 * sum((p**2).sum() for p in net.params.values()))
