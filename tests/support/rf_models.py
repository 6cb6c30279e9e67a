"""Small uses of rf's modules, in code that runs on upstream too. `record_rf_models.py` notes what upstream gives.

Each gets the namespace `rf` and the `Inputs`, and returns a module and a function of the inputs that calls it.
"""

import zlib
from typing import NamedTuple

import numpy as np

MODELS = {}


class Model(NamedTuple):
    make: object
    options: dict
    version: int
    train: bool


class Inputs:
    """Two sequences of different lengths. Their padding holds values too, because some versions read it."""

    def __init__(self, rf, batch=None):
        def tensor(name, dims, value, **options):
            return rf.convert_to_tensor(value, dims=[self.batch, *dims], name=name, **options)

        random = np.random.RandomState(1)
        self.batch = batch or rf.Dim(2, name="batch")
        self.features, self.width, self.vocab = rf.Dim(6, name="in"), rf.Dim(8, name="width"), rf.Dim(5, name="vocab")
        self.time = rf.Dim(tensor("time", [], np.int32([7, 4])), name="time")
        self.label_time = rf.Dim(tensor("label_time", [], np.int32([2, 3])), name="label_time")
        self.x = tensor("x", [self.time, self.features], random.randn(2, 7, 6).astype("float32"))
        self.y = tensor("y", [self.label_time, self.features], random.randn(2, 3, 6).astype("float32"))
        self.labels = tensor("labels", [self.label_time], np.int32([[1, 4, 2], [3, 0, 1]]), sparse_dim=self.vocab)


def parameter_value(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.7, 0.7, shape).astype("float32")
    return values + 1 if name.endswith(("scale", "gamma", "variance")) else values


def as_array(tensor):
    """Without padding, and with the axes in an order that does not depend on the back end."""
    order = sorted(tensor.dims, key=lambda dim: (dim.name != "batch", dim.dimension or 0))
    return np.asarray(tensor.copy_masked(0).copy_transpose(order).raw_tensor)


def model(*, versions=(30,), train=False, **variants):
    """Register a function: plain, or once with each of the `variants` of its options."""

    def register(make):
        for variant, options in (variants or {"": {}}).items():
            for version in versions:
                name = "-".join(filter(None, [make.__name__, variant, f"v{version}" * (len(versions) > 1)]))
                MODELS[name] = Model(make, options, version, train)
        return make

    return register


@model()
def linear(rf, d):
    module = rf.Sequential(rf.Linear(d.features, d.features), rf.tanh, rf.Linear(d.features, d.vocab, with_bias=False))
    return module, lambda d: module(d.y)


@model()
def embedding(rf, d):
    module = rf.Embedding(d.vocab, d.features)
    return module, lambda d: module(d.labels)


@model(
    versions=(22, 23, 24),
    same={"filter_size": 4, "padding": "same", "strides": 2},
    grouped={"filter_size": 2, "padding": "valid", "dilation_rate": 2, "groups": 3, "with_bias": False},
)
def conv1d(rf, d, **options):
    module = rf.Conv1d(d.features, d.features, **options)
    return module, lambda d: module(d.x, in_spatial_dim=d.time)[0]


@model(plain={"kind": "Conv"}, transposed={"kind": "TransposedConv"})
def conv2d(rf, d, kind):
    channels, rows = rf.Dim(2, name="channels"), rf.Dim(3, name="rows")
    module = getattr(rf, f"{kind}2d")(channels, rf.Dim(1, name="out"), (2, 2), padding="valid", strides=(2, 1))

    def call(d):
        image = rf.split_dims(d.y, axis=d.features, dims=[rows, channels])
        return module(image, in_spatial_dims=[d.label_time, rows])[0]

    return module, call


@model(plain={"kind": "Conv", "padding": "same"}, transposed={"kind": "TransposedConv", "padding": "valid"})
def conv3d(rf, d, kind, padding):
    channel, rows, columns = rf.Dim(1, name="channel"), rf.Dim(3, name="rows"), rf.Dim(2, name="columns")
    module = getattr(rf, f"{kind}3d")(channel, channel, (2, 2, 1), padding=padding)

    def call(d):
        volume = rf.expand_dim(rf.split_dims(d.y, axis=d.features, dims=[rows, columns]), dim=channel)
        return module(volume, in_spatial_dims=[d.label_time, rows, columns])[0]

    return module, call


@model(versions=(22, 23))
def transposed_conv1d(rf, d):
    module = rf.TransposedConv1d(d.features, d.vocab, 3, padding="valid", strides=2)
    return module, lambda d: module(d.y, in_spatial_dim=d.label_time)[0]


@model(
    layer={"kind": "LayerNorm"},
    rms={"kind": "RMSNorm", "eps": 0.1},
    group={"kind": "GroupNorm", "num_groups": 2},
    batch={"kind": "BatchNorm"},
    untracked={"kind": "BatchNorm", "track_running_stats": False, "affine": False, "use_mask": False},
)
def norm(rf, d, kind, **options):
    module = getattr(rf, kind)(d.features, **options)
    return module, lambda d: module(d.y)


@model()
def norm_over_time(rf, d):
    module = rf.ModuleList(rf.GroupNormSpatial(d.features, num_groups=3), rf.Normalize(param_dims=d.features))
    return module, lambda d: [module[0](d.y, spatial_dim=d.label_time), module[1](d.x, axis=d.time)]


@model(train=True, masked={}, unmasked={"use_mask": False, "momentum": 0.3})
def batch_norm_training(rf, d, **options):
    module = rf.BatchNorm(d.features, **options)
    return module, lambda d: [module(d.y), module.running_mean + 0, module.running_variance + 0]


@model(
    plain={"kind": "LSTM"},
    zoneout={"kind": "ZoneoutLSTM", "zoneout_factor_cell": 0.2, "zoneout_factor_output": 0.1, "forget_bias": 1.0},
    reordered={"kind": "ZoneoutLSTM", "zoneout_factor_output": 0.3, "use_zoneout_output": False, "parts_order": "ijfo"},
)
def lstm(rf, d, kind, **options):
    module = getattr(rf, kind)(d.features, d.vocab, **options)

    def call(d):
        state = module.default_initial_state(batch_dims=[d.batch])
        outputs, state = module(d.y, state=state, spatial_dim=d.label_time)
        step, state = module(rf.gather(d.x, indices=0, axis=d.time), state=state, spatial_dim=rf.single_step_dim)
        return [outputs, step, state.c]

    return module, call


def _heads(d):
    return {"key_dim_total": d.width, "value_dim_total": d.features, "num_heads": 2}


_RELATIVE = {"learnable_pos_emb": True, "learnable_pos_emb_clipping": 2, "separate_pos_emb_per_head": False}


@model(
    plain={"kind": "SelfAttention"},
    rotary={"kind": "RotaryPosSelfAttention", "with_bias": False},
    relative={"kind": "RelPosSelfAttention"},
    learned={"kind": "RelPosSelfAttention", "with_linear_pos": False, "with_pos_bias": False, **_RELATIVE},
)
def self_attention(rf, d, kind, **options):
    module = getattr(rf, kind)(d.features, d.vocab, **_heads(d), **options)
    return module, lambda d: module(d.x, axis=d.time)


@model(
    plain={"kind": "CausalSelfAttention"},
    rotary={"kind": "RotaryPosCausalSelfAttention"},
    relative={"kind": "RelPosCausalSelfAttention"},
    learned={"kind": "RelPosCausalSelfAttention", **_RELATIVE},
)
def causal_attention(rf, d, kind, **options):
    module = getattr(rf, kind)(d.features, None, **_heads(d), **options)

    def call(d):
        outputs, state = module(d.y, axis=d.label_time)
        if kind.startswith("RelPos"):
            # Upstream cannot go on from histories of different lengths here.
            state = module.default_initial_state(batch_dims=[d.batch])
        for frame in range(2):
            step, state = module(rf.gather(d.x, indices=frame, axis=d.time), axis=rf.single_step_dim, state=state)
        return [outputs, step]

    return module, call


@model()
def cross_attention(rf, d):
    module = rf.CrossAttention(d.features, d.features, d.vocab, **_heads(d))
    return module, lambda d: module(d.y, module.transform_encoder(d.x, axis=d.time))


@model()
def dot_attention(rf, d):
    def call(d):
        causal = {"axis": d.label_time, "causal_query_spatial_dim": d.label_time, "scale": 0.7}
        over_x = rf.dot_attention(d.y, d.x, d.x, key_dim=d.features, axis=d.time)
        return [over_x, rf.dot_attention(d.y, d.y, d.y, key_dim=d.features, **causal)]

    return rf.Module(), call


@model()
def encodings(rf, d):
    module = rf.LearnedRelativePositionalEncoding(d.features, clipping=1, causal=True)

    def call(d):
        pair = {"query_spatial_dim": rf.Dim(2, name="queries"), "key_value_spatial_dim": rf.Dim(3, name="keys")}
        absolute = rf.sinusoidal_positional_encoding(spatial_dim=d.vocab, feat_dim=d.width, offset=3, base=50.0)
        relative, _ = rf.relative_positional_encoding(feat_dim=d.width, query_offset=1, **pair)
        of_labels = rf.sinusoidal_encoding(d.labels, feat_dim=d.features)
        return [
            absolute,
            of_labels,
            module.full_matrix(query_offset=1, **pair),
            *map(_summed(rf), [relative, module(**pair)[0]]),
        ]

    return module, call


def _summed(rf):
    """A sum over the distances that depends on their order. Their dim is static here and dynamic upstream."""
    return lambda x: rf.matmul(x, rf.range_over_dim(x.dims[0], dtype="float32") + 1.0, reduce=x.dims[0])


@model(plain={"kind": "FeedForward"}, gated={"kind": "FeedForwardGated"})
def feed_forward(rf, d, kind):
    module = getattr(rf, kind)(d.features)
    return module, lambda d: module(d.y)


@model(versions=(16, 23, 24, 29), train=True)
def conformer_training(rf, d):
    sizes = {"filter_sizes": [(3, 3), (2, 3)], "strides": [1, (2, 1)], "pool_sizes": [(1, 2)]}
    front = rf.ConformerConvSubsample(d.features, out_dims=[rf.Dim(2, name="a"), rf.Dim(3, name="b")], **sizes)
    calm = {"dropout": 0.0, "att_dropout": 0.0, "input_dropout": 0.0}
    module = rf.ConformerEncoder(d.features, d.width, num_layers=2, input_layer=front, conv_kernel_size=4, **calm)
    return module, lambda d: [module(d.x, in_spatial_dim=d.time)[0], module.layers[1].conv_block.norm.running_mean + 0]


@model()
def conformer_from_dicts(rf, d):
    layer = rf.build_dict(
        rf.ConformerEncoderLayer,
        ff=rf.build_dict(rf.ConformerPositionwiseFeedForward, activation=rf.build_dict(rf.gelu), with_bias=False),
        self_att=rf.build_dict(rf.RotaryPosSelfAttention, with_bias=False),
        conv_norm=rf.build_dict(rf.GroupNormSpatial, num_groups=2),
        norm=rf.RMSNorm,
        num_heads=2,
    )
    front = rf.build_dict(
        rf.ConformerConvSubsample, out_dims=[2], filter_sizes=[(2, 2)], pool_sizes=[(2, 2)], padding="valid"
    )
    parts = {"input_layer": front, "encoder_layer": layer, "pos_enc": rf.sinusoidal_positional_encoding}
    module = rf.ConformerEncoder(d.features, 8, num_layers=1, ff_dim=rf.Dim(3, name="ff"), conv_kernel_size=3, **parts)
    return module, lambda d: module(d.x, in_spatial_dim=d.time)[0]


@model()
def transformer_encoder(rf, d):
    module = rf.TransformerEncoder(d.vocab, d.width, num_layers=2, num_heads=2, embed_dim=d.features)
    return module, lambda d: module(d.labels, spatial_dim=d.label_time)


@model(versions=(19, 20))
def transformer_decoder(rf, d):
    module = rf.TransformerDecoder(d.features, d.vocab, d.width, num_layers=2, num_heads=2, ff_dim=rf.Dim(3, name="ff"))

    def call(d):
        encoder = module.transform_encoder(d.x, axis=d.time)
        state = module.default_initial_state(batch_dims=[d.batch])
        logits, state = module(d.labels, spatial_dim=d.label_time, state=state, encoder=encoder)
        label = rf.gather(d.labels, indices=0, axis=d.label_time)
        return [logits, module(label, spatial_dim=rf.single_step_dim, state=state, encoder=encoder)[0]]

    return module, call


@model()
def language_model(rf, d):
    layer_opts = {"self_att": rf.build_dict(rf.RotaryPosCausalSelfAttention, with_bias=False)}
    parts = {"ff": rf.build_dict(rf.FeedForwardGated, ff_dim=3), "norm": rf.RMSNorm, "decoder_layer_opts": layer_opts}
    module = rf.TransformerDecoder(None, d.vocab, 8, num_layers=1, num_heads=2, pos_enc=None, **parts)

    def call(d):
        state = module.default_initial_state(batch_dims=[d.batch])
        return module(d.labels, spatial_dim=d.label_time, state=state, output_only_last_frame=True)[0]

    return module, call


@model()
def conformer_v2_with_e_branchformer(rf, d):
    subsample = rf.ConformerConvSubsample(d.features, out_dims=[rf.Dim(2)], filter_sizes=[(2, 2)], strides=[(2, 2)])
    layer = rf.build_dict(rf.EBranchformerLayer, cgmlp_ff_dim=3, cgmlp_conv_kernel=3, ff_dim=rf.Dim(3, name="ff"))
    module = rf.ModuleList(
        rf.ConformerFrontend(d.features, d.width, input_layer=subsample, input_embedding_scale=2.0),
        rf.ConformerEncoderV2(d.width, num_layers=1, num_heads=2, encoder_layer=layer),
    )

    def call(d):
        x, time = module[0](d.x, in_spatial_dim=d.time)
        return module[1](x, spatial_dim=time)

    return module, call


@model()
def e_branchformer_parts(rf, d):
    module = rf.ModuleList(
        rf.FeedForwardConvGated(d.features, kernel_size=2, gate_activation=rf.tanh, with_bias=False),
        rf.EBranchformerMerge(in_dim1=d.features, in_dim2=d.features, out_dim=d.vocab),
        rf.EBranchformerLayer(d.features, num_heads=1),
    )
    return module, lambda d: module[1](module[0](d.y, spatial_dim=d.label_time), d.y, spatial_dim=d.label_time)


@model(train=True)
def running_mean(rf, d):
    module = rf.RunningMean(d.features, alpha=0.25)
    return module, lambda d: (module(d.x), module(d.y))[1] + 0


@model()
def parametrized(rf, d):
    class Product(rf.Module):
        def __init__(self):
            self.first, self.second = rf.Parameter([d.vocab]), rf.Parameter([d.vocab])

        def __call__(self):
            return self.first * self.second

    module = rf.register_parametrization(rf.Linear(d.features, d.vocab), "weight", rf.square)
    rf.register_parametrization(module, "bias", Product(), keep_existing_param=False)
    module.register_forward_hook(lambda module, args, kwargs, result: result + 1)
    module.register_forward_hook(lambda module, args, kwargs, result: result * 3, prepend=True)
    module.register_forward_hook(lambda module, args, kwargs, result: -result).remove()
    return module, lambda d: module(d.y)
