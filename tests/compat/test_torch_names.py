"""`import torch` in config code."""

import sys
import types

import pytest

import returnn_tf.frontend as rf
from returnn_tf import compat
from returnn_tf.base import UserError
from returnn_tf.compat import torch_names
from returnn_tf.frontend.run_context import running

MODULE = """
from typing import Optional
import torch, torch.nn.functional as F
from torch import nn
from returnn.torch.frontend.bridge import rf_module_to_pt_module
from returnn_common.nn import Module

class Raw(nn.Module):
    size: torch.Size = None

@torch.no_grad()
@torch.jit.script
def is_raw(x: Optional[torch.Tensor], y: torch.Tensor | None = None):
    return isinstance(x, torch.Tensor)

def joined(x):
    return torch.cat([x, x])
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_names, "_is_installed", lambda package: False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "typed_with_torch.py").write_text(MODULE)
    (tmp_path / "my.config").write_text("import importlib\nmodule = importlib.import_module('typed_with_torch')")
    yield compat.load_config(tmp_path / "my.config")
    del sys.modules["typed_with_torch"]


def test_imports_hints_and_decorators_work_without_pytorch(config):
    assert config.typed_value("module").is_raw(3) is False
    assert str(config.typed_value("module").torch.bfloat16) == "torch.bfloat16"


def test_a_call_names_its_line_and_the_function_of_rf(config):
    module = config.typed_value("module")
    with pytest.raises(UserError, match=r"(?s)typed_with_torch\.py', line 17.*torch\.cat is a call.*Use rf\.concat\."):
        module.joined(1)
    with pytest.raises(UserError, match=r"Use rf\.log_softmax\."):
        module.F.log_softmax(1)
    with pytest.raises(UserError, match=r"the class Raw derives from torch\.nn\.Module"):
        module.Raw()
    with pytest.raises(UserError, match="a call into returnn_common"):
        module.Module()
    with running(rf.RunCtx(stage="train_step", train_flag=True)), pytest.raises(UserError, match=r"rf\.stop_gradient"):
        module.is_raw(3)


def test_an_installed_pytorch_serves_all_but_the_step(monkeypatch):
    installed = types.ModuleType("torch")
    installed.rand = lambda: 0.5
    monkeypatch.setitem(sys.modules, "torch", installed)
    monkeypatch.setattr(torch_names, "_is_installed", lambda package: True)
    torch = torch_names.torch_module("torch")
    with running(None):
        assert torch.rand() == 0.5
    with running(rf.RunCtx(stage="forward_step")), pytest.raises(UserError, match=r"Use rf\.random_uniform\."):
        torch.rand()
