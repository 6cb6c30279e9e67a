import builtins
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import tensorflow as tf

from returnn_tf import compat
from returnn_tf.base import UserError
from returnn_tf.compat.aliases import OLD_NAMES


@pytest.mark.parametrize(("old", "new"), OLD_NAMES.items())
def test_an_old_module_has_the_objects_of_the_new_one(old, new):
    compat.install()
    wanted = importlib.import_module(new)
    for name in (old, f"returnn.{old}"):
        found = importlib.import_module(name)
        assert {key: getattr(found, key) for key in found.__all__} == {k: getattr(wanted, k) for k in wanted.__all__}
    assert wanted.__all__ or old == "extern"


def test_sub_modules_come_by_attribute_and_by_their_old_path(load):
    config = load("""
        import returnn
        from extern.HawkAaronWarpTransducer import rnnt_loss
        from returnn.config import get_global_config
        same = returnn.extern.HawkAaronWarpTransducer.rnnt_loss is rnnt_loss, get_global_config() is config
    """)
    assert config.typed_value("same") == (True, True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("from TFUtil import were_bc", "does not offer 'were_bc' in 'TFUtil'. Did you mean 'where_bc'"),
        ("import TFUtil; TFUtil.VariableAssigner", "does not offer 'VariableAssigner' in 'TFUtil'"),
        ("import TFUpdater", "does not offer the module 'TFUpdater'"),
        ("import returnn.jax.engine", "does not offer the module 'returnn.jax'"),
        (
            "import tensorflow as tf; tf.contrib.rnn",
            "neither TensorFlow nor returnn_tf offers 'tensorflow.contrib.rnn'",
        ),
        ("from TFUtil import Data; Data('x', dim=2).copy_nicely", "does not offer Data.copy_nicely"),
        ("import tensorflow as tf; tf.get_variable('w', [2])", "works only in code that a layer runs"),
    ],
)
def test_a_lacking_name_is_an_error_that_says_so(load, code, message):
    with pytest.raises(UserError, match=message) as caught:
        load(code)
    assert "line 2" in str(caught.value)


def test_nothing_loads_before_it_is_imported_and_an_installed_upstream_is_not_found(tmp_path):
    (tmp_path / "returnn").mkdir()
    for name in ("returnn/__init__.py", "Util.py", "TFEngine.py"):
        (tmp_path / name).write_text("raise SystemExit('the other copy was loaded')")
    script = """
        import inspect, pickle, sys
        from returnn_tf import compat
        compat.install()
        import returnn, Util, Config
        before = set(sys.modules)
        for module in list(sys.modules.values()):
            for name in ("torch", "__file__", "__wrapped__", "__path__", "__warningregistry__"):
                getattr(module, name, None)
        inspect.getmodule(inspect.currentframe()), pickle.whichmodule(object(), "Tensor"), inspect.getmembers(returnn)
        print(sorted(set(sys.modules) - before), "tensorflow" in sys.modules, Util.PY3)
    """
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[] False True", done.stderr


def test_only_config_code_gets_the_old_names_of_tensorflow(load, tmp_path, monkeypatch):
    for folder, name in (("own", "my_helpers"), ("site-packages", "their_library")):
        (tmp_path / folder / name).mkdir(parents=True)
        (tmp_path / folder / name / "__init__.py").write_text("from .inner import has_log")
        (tmp_path / folder / name / "inner.py").write_text("import tensorflow as tf\nhas_log = hasattr(tf, 'log')")
        monkeypatch.syspath_prepend(tmp_path / folder)
    config = load("""
        import my_helpers, their_library
        import tensorflow.compat.v1 as v1
        v1.disable_eager_execution()
        def later():
            from tensorflow import log
            return float(log(1.0)), my_helpers.has_log, their_library.has_log
    """)
    assert config.typed_value("later")() == (0.0, True, False)
    assert not hasattr(tf, "log")
    assert tf.executing_eagerly()


def test_config_code_sees_later_changes_to_builtins_and_can_pickle(load, monkeypatch):
    config = load("""
        import pickle
        def read(): return open("nowhere")
        def dumped(): return pickle.dumps((iter([1]), "a".upper))
    """)
    assert next(pickle.loads(config.typed_value("dumped")())[0]) == 1
    monkeypatch.setattr(builtins, "open", lambda name: name.upper())
    assert config.typed_value("read")() == "NOWHERE"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_process_can_import_an_old_name(load):
    config = load("""
        def work(queue):
            from Util import hms
            queue.put(hms(3725))
    """)
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    worker = context.Process(target=config.typed_value("work"), args=(queue,))
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert queue.get() == "1:02:05"


def test_the_small_tools_of_util(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_PATH", "/a/lib:/a/library:/a/lib/x")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "by_path.py").write_text("import tensorflow as tf\nname = tf.to_float.__name__")
    config = load(f"""
        from Util import NumbersDict, cleanup_env_var_path, generic_import_module
        cleanup_env_var_path("SOME_PATH", "/a/lib")
        sizes = NumbersDict({{"data": 60}}, broadcast_value=10) // 2 + NumbersDict({{"classes": 1}})
        name = generic_import_module({str(tmp_path / "by_path.py")!r}).name
    """)
    values = config.typed_dict
    assert os.environ["SOME_PATH"] == "/a/library"
    assert (values["sizes"], values["sizes"]["other"]) == ({"data": 30, "classes": 6}, 5)
    assert values["name"] == "to_float"


CLUSTER = '{"cluster": {"chief": ["a:1"], "worker": ["b:1", "b:2"]}, "task": {"type": "worker", "index": 1}}'
SLURM = {"JOB_ID": "7", "STEP_NUM_TASKS": "4", "STEP_TASKS_PER_NODE": "2(x2)", "STEP_NODELIST": "n[1-2]"}


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({}, (0, 1, 0, 1)),
        ({"TF_CONFIG": CLUSTER}, (2, 3, 1, 2)),
        (
            {f"OMPI_COMM_WORLD_{key}": n for key, n in {"SIZE": "3", "RANK": "1", "LOCAL_SIZE": "3"}.items()},
            (1, 3, 1, 3),
        ),
        ({f"SLURM_{key}": n for key, n in (SLURM | {"NODEID": "1", "LOCALID": "0"}).items()}, (2, 4, 0, 2)),
    ],
    ids=["alone", "TF_CONFIG", "Open MPI", "Slurm"],
)
def test_a_config_knows_its_worker(load, monkeypatch, environment, place):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    config = load("""
        from TFHorovod import get_ctx
        before, use_horovod = get_ctx(), True
        ctx = get_ctx()
        place = ctx.rank(), ctx.size(), ctx.local_rank(), ctx.local_size()
    """)
    assert (config.typed_value("before"), config.typed_value("place")) == (None, place)


def test_reading_another_config_keeps_the_global_one(load, tmp_path):
    (tmp_path / "other.config").write_text("size = 3")
    config = load(f"""
        from returnn.config import Config, get_global_config
        other = Config()
        other.load_file({str(tmp_path / "other.config")!r})
    """)
    assert config.typed_value("other").int("size") == 3
    assert config.typed_value("get_global_config")() is config
