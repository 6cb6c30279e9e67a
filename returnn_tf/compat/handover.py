"""What `import returnn` does in a folder that serves as a job manager's `returnn_root`.

The `returnn/__init__.py` of such a folder runs this file by its path, since that Python may have neither this package
nor TensorFlow. So only the standard library is imported at the top.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def hand_over(init_file: str) -> None:
    """Replace the module `returnn`, which is running `init_file`: by an installed RETURNN, or else by our names."""
    # In front, a checkout's folders `datasets` and `tools` would hide installed packages.
    root = Path(init_file).resolve().parents[1]
    sys.path.sort(key=lambda entry: Path(entry).resolve() == root)

    del sys.modules["returnn"]
    if upstream := _installed_upstream():
        _import(upstream)
        return
    if missing := [name for name in ("numpy", "h5py", "webencodings") if not importlib.util.find_spec(name)]:
        hint = f"Run: {sys.executable} -m pip install {' '.join(missing)}"
        raise ModuleNotFoundError(f"`import returnn` from {root} needs {', '.join(missing)}. {hint}", name=missing[0])
    if "returnn_tf" not in sys.modules:
        # A checkout keeps some sub-packages beside the package, where only an install would find them.
        folders = [_PACKAGE] if (_PACKAGE / "datasets").is_dir() else [_PACKAGE, _PACKAGE.parent]
        search = {"submodule_search_locations": list(map(str, folders))}
        _import(importlib.util.spec_from_file_location("returnn_tf", _PACKAGE / "__init__.py", **search))  # type: ignore[arg-type]

    from returnn_tf.compat.importer import install_package

    install_package().__file__ = init_file


def _installed_upstream() -> ModuleSpec | None:
    """Wherever it is on the path, or if it is an editable install. Folders like ours have no `config.py`."""
    specs = [PathFinder.find_spec("returnn", [entry]) for entry in sys.path]
    specs += [finder.find_spec("returnn", None) for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return next(
        (spec for spec in specs if spec and spec.origin and Path(spec.origin, "../config.py").resolve().exists()), None
    )


def _import(spec: ModuleSpec | None) -> None:
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
