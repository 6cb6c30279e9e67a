"""Small trainings with `backend = "torch"` or `"tensorflow"`, which run the same under RETURNN.

`tools/benchmarks/compare_torch_engine.py --record` stores what RETURNN makes of them in `RECORDINGS`.
"""

from pathlib import Path

RECORDINGS = Path(__file__).with_name("torch_recordings")

CONFIG = """#!rnn.py
import numpy as np
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

backend, behavior_version, device, log_verbosity = "torch", 25, "cpu", 2
model, learning_rate_file, num_epochs, learning_rate = "./model", "rates", 2, 0.05
batch_size, max_seqs = 12, 3
time, labels, hidden = Dim(None, name="time"), Dim(5, name="labels"), Dim(3, name="hidden")
extern_data = {"data": {"dims": [batch_dim, time], "sparse_dim": labels, "dtype": "int32"}}
mode = "plain"

def _dataset(seed, lengths):
    data = [{"data": np.random.default_rng([seed, i]).integers(0, 5, n).astype("int32")} for i, n in enumerate(lengths)]
    return {"class": "StaticDataset", "data": data, "output_dim": {"data": (5, 1)}}

train = lambda: _dataset(1, [3, 4, 2, 6, 5, 4, 4, 7, 3, 2, 6, 8])

class Model(rf.Module):
    def __init__(self):
        self.inner = rf.Module()
        self.inner.embedding = rf.Embedding(labels, hidden)
        self.norm = rf.LayerNorm(hidden)
        self.late, self.sometimes = rf.Linear(hidden, hidden), rf.Linear(hidden, hidden)
        self.unused, self.output = rf.Linear(hidden, hidden), rf.Linear(hidden, labels)
        self.table = self.inner.embedding.weight  # shared, and nearer to the root than its owner
        self.gain = rf.Parameter([hidden], trainable=False)
        self.output.weight.weight_decay = 0.3  # which these engines do not read
        self.scale = 1.0
        for module in (self.inner.embedding, self.norm, self.late, self.sometimes, self.unused, self.output, self):
            for name, parameter in sorted(module.named_parameters(recurse=False)):
                shape = [dim.dimension for dim in parameter.dims]
                parameter.initial = np.random.default_rng([*name.encode(), *shape]).normal(size=shape).astype("float32")

def get_model(**_):
    return Model()

def train_step(*, model, extern_data, **_):
    data, context = extern_data["data"], rf.get_run_ctx()
    x = model.norm(model.inner.embedding(data)) * model.gain
    if mode == "branches":
        x = x + model.late(x) if context.epoch > 1 else x
        x = rf.cond(context.get_step_tensor() % 3 == 0, lambda: x + model.sometimes(x), lambda: x)
    logits = model.output(rf.tanh(x)) * model.scale
    loss = rf.cross_entropy(estimated=logits, target=data, axis=labels, estimated_type="logits")
    loss.mark_as_loss("ce", use_normalized_loss=True)
    if mode != "plain":
        rf.reduce_sum(x * x, axis=hidden).mark_as_loss("size", scale=0.01)
        (rf.reduce_argmax(logits, axis=labels) != data).mark_as_loss("fer", as_error=True)

def forward_step(*, model, extern_data, **_):
    x = model.output(model.inner.embedding(extern_data["data"]))
    x.mark_as_default_output(shape=[batch_dim, time, labels])
"""

OPTIMIZERS = {
    "sgd": {"class": "SGD", "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
    "nesterov": {"class": "sgd", "momentum": 0.8, "nesterov": True},
    "adam": {"class": "adam", "epsilon": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9)},
    "amsgrad": {"class": "adam", "amsgrad": True, "betas": (0.5, 0.5), "maximize": True},
    "adamw": {"class": "adamw"},
    "radam": {"class": "RAdam", "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "nadam": {"class": "nadam", "weight_decay": 0.1},
    "adamax": {"class": "adamax"},
    "adagrad": {"class": "adagrad", "lr_decay": 0.1, "initial_accumulator_value": 0.2},
    "adadelta": {"class": "adadelta", "eps": 0.01},
    "rmsprop": {"class": "rmsprop", "momentum": 0.5, "centered": True},
    "lion": {"class": "returnn.torch.optim.lion.Lion", "weight_decay": 0.01, "decoupled_weight_decay": True},
}

_SCHEDULE = """
dev = lambda: _dataset(2, [4, 2, 9, 3, 5])
max_seq_length = {"data": 7}
def dynamic_learning_rate(*, global_train_step, epoch, epoch_continuous, learning_rate, **_):
    return learning_rate * (0.5 + epoch_continuous) / epoch if global_train_step > 1 else 0.01
"""

CASES = {name: f"optimizer = {options!r}\n" for name, options in OPTIMIZERS.items()} | {
    "recipe": _SCHEDULE
    + """
mode, num_epochs, calculate_exp_loss, log_grad_norm = "scored", 3, True, True
eval_datasets = {"devtrain": _dataset(3, [8, 3, 5])}
optimizer = {"class": "adamw", "weight_decay": 0.3, "weight_decay_modules_blacklist": ["rf.Embedding"]}
accum_grad_multiple_step, gradient_clip, gradient_clip_global_norm, batch_size_dev = 2, 0.8, 1.0, 20
""",
    "branches": """
mode, num_epochs = "branches", 3
def _check(*, rf_module, full_param_name, **_):
    return False if isinstance(rf_module, rf.LayerNorm) else True if full_param_name == "bias" else None
optimizer = {"class": "adamw", "weight_decay": 0.3, "weight_decay_custom_include_check": _check}
def accum_grad_multiple_step(*, epoch_continuous, **_):
    return 1 if epoch_continuous < 2.3 else 2
""",
    "hooks": """
optimizer = {"class": "adam"}
def epoch_start(*, epoch, model, dataset_name, **_):
    model.scale = 1.0 / epoch
    if dataset_name == "train":
        model.gain.assign(model.gain * 0.5)
load_model_post_hooks = [lambda *, model, **_: model.gain.assign(model.gain + 1.0)]
""",
    "groups": """
from returnn.torch.frontend.bridge import wrapped_pt_module_to_rf_module
from returnn.torch.updater import wrap_user_blacklist_wd_modules
def _groups(*, model, optimizer_opts, **_):
    spared, factor = wrap_user_blacklist_wd_modules(["rf.LayerNorm"]), optimizer_opts.pop("factor")
    norms = [each for _, each in model.named_modules() if isinstance(wrapped_pt_module_to_rf_module(each), spared)]
    return [
        {"params": [model.output.weight]},
        {"params": [model.table], "learning_rate_multiplier": factor, "betas": (0.5, 0.9)},
        {"params": [each for module in norms for each in module.parameters()], "weight_decay": 0.0},
    ]
optimizer = {"class": "adamw", "weight_decay": 0.3, "param_groups_custom": _groups, "factor": 0.25}
""",
    "limits": """
optimizer, packed_batch_size = {"class": "sgd"}, {"data": 13, "area": 60}
packed_batch_cost = {"area": lambda lengths: lengths["data"] ** 2}
def batch_size(*, epoch_continuous, **_):
    return int(8 + 9 * epoch_continuous)
def max_seqs(*, epoch, seq_idx, **_):
    return epoch + 1 + (seq_idx > 5)
""",
    "buckets": """
optimizer = {"class": "sgd"}
torch_batching = {"class": "BucketOrderingIterDataPipe", "buckets": [(7, 2), (2, 3), (4, 4)], "length_key": "data"}
""",
    "tensorflow": _SCHEDULE
    + """
backend, mode, eval_batch_size, gradient_clip_global_norm = "tensorflow", "scored", 9, 1.0
optimizer = {"class": "adamw", "epsilon": 1e-8, "weight_decay": 0.3, "weight_decay_modules_blacklist": ["rf.LayerNorm"]}
""",
}
"""What each case adds to `CONFIG`."""


def config_of(case):
    workers = "" if case == "tensorflow" else 'torch_dataloader_opts = {"num_workers": 0}\n'
    return CONFIG + workers + CASES[case]
