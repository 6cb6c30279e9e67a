"""Maps the top-level source folders into the package, and builds the C++ libraries. The build needs no TensorFlow."""

import os
import platform
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOLDERS = {"returnn_tf": "returnn_tf"} | {f"returnn_tf.{name}": name for name in ("native_ops", "datasets", "layers")}

NATIVE = Path("native_ops")
CONFINEMENT = Path("returnn_tf/engine/distributed/confinement/redirect.cc")
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", f"-I{NATIVE}"]

# Each file of kernels/cpu is compiled once per instruction set. The weakest must come first: of several copies of a
# standard template, the linker keeps the first.
VARIANTS = [["-DRTF_ISA=baseline", "-DRTF_LANES=4", "-DRTF_BASELINE"]]
if platform.machine() == "x86_64":
    VARIANTS += [
        ["-DRTF_ISA=avx2", "-DRTF_LANES=8", "-mavx2", "-mfma"],
        ["-DRTF_ISA=avx512", "-DRTF_LANES=16", "-mavx512f", "-mavx512dq", "-mfma"],
    ]


def build_ops(target: Path) -> None:
    folders = "kernels/runtime", "kernels/decoding", "tf"
    units = [[str(source)] for folder in folders for source in sorted(NATIVE.glob(f"{folder}/*.cc"))]
    units += [[str(source), *variant] for variant in VARIANTS for source in sorted(NATIVE.glob("kernels/cpu/*.cc"))]
    link_flags = ["-ldl", f"-Wl,--version-script={NATIVE}/kernels/exports.map"] if sys.platform == "linux" else []
    build_library(target, units, link_flags)


def build_confinement(target: Path) -> None:
    build_library(target, [[str(CONFINEMENT)]], [])


def build_library(target: Path, units: list[list[str]], link_flags: list[str]) -> None:
    """Compile and link a library. It replaces `target` in one step, because a running job may be loading that."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build") as folder:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda unit, output: run_compiler("-c", *unit, "-o", output), units, objects))
        run_compiler("-shared", *objects, *link_flags, "-o", f"{folder}/library")
        os.replace(f"{folder}/library", target)


def run_compiler(*arguments: str) -> None:
    """The kernels rely on IEEE rounding and infinities, whatever the user's flags say."""
    user_flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    subprocess.run([*COMPILER, *user_flags, "-fno-fast-math", *FLAGS, *arguments], check=True)


class BuildLibraries(build_ext):
    """Builds plain shared libraries rather than Python modules. If one fails, the install goes on without it."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        ops, confinement = (Path(self.get_ext_fullpath(extension.name)) for extension in self.extensions)
        self.attempt(build_confinement, confinement, "the workers' confinement, so several workers will not start")
        self.attempt(build_ops, ops, "the native ops, so slower stock ops will stand in")
        self.build_cuda_kernels(ops.parent)

    def attempt(self, build: Callable[[Path], None], target: Path, what: str) -> None:
        try:
            build(target)
        except (OSError, subprocess.CalledProcessError) as error:
            target.unlink(missing_ok=True)  # One from an earlier build may not fit these sources.
            self.warn(f"cannot build {what}: {error}")

    def build_cuda_kernels(self, folder: Path) -> None:
        cuda = runpy.run_path(str(NATIVE / "gpu/build.py"))
        target = folder / cuda["KERNELS"]
        try:
            if cuda["find_nvcc"]():
                cuda["build_kernels"](target)
                return
        except (OSError, cuda["BuildError"]) as error:
            self.warn(f"cannot build the CUDA kernels: {error}")
        target.unlink(missing_ok=True)


class AnyPythonWheel(bdist_wheel):
    """The libraries do not use Python, so one wheel serves every Python 3 on the platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    package_dir=FOLDERS,
    packages=[
        name + sub for name, folder in FOLDERS.items() for sub in ["", *(f".{p}" for p in find_packages(folder))]
    ],
    package_data={
        "returnn_tf": ["py.typed"],
        "returnn_tf.native_ops.gpu": ["glue.cc"],
        "returnn_tf.recipes": ["*.config"],
    },
    include_package_data=False,
    ext_modules=[
        Extension("returnn_tf.native_ops.libreturnn_tf_ops", sources=[], optional=True),
        Extension("returnn_tf.engine.distributed.confinement.libreturnn_tf_confinement", sources=[], optional=True),
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
