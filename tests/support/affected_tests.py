"""Print the tests that the present change needs, for `make test-changed`.

The change is all that differs from the commit given as the argument, by default HEAD. The tests mirror the source, so
each changed file names the nearest folder of tests. A few fast tests of the whole product always run.
"""

import subprocess
import sys
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[2]
ALWAYS = ["tests/test_docs.py", "tests/test_docstrings.py", "tests/test_parity.py"]
CUDA_FOLDERS = ("native_ops/gpu/", "native_ops/kernels/cuda/")


def tests_of(changed):
    """The test file or folder for one changed path, or None if it has none."""
    path = PurePosixPath(changed)
    if path.name.startswith("test_"):
        return changed if (ROOT / path).exists() else None
    if changed.startswith(CUDA_FOLDERS):
        return "tests/gpu"
    folders = path.parent.parts[1:] if path.parts[0] in ("returnn_tf", "tests") else path.parent.parts
    for depth in range(len(folders), 0, -1):
        mirror = PurePosixPath("tests", *folders[:depth])
        if any((ROOT / mirror).rglob("test_*.py")):
            return str(mirror)
    return None


def selection(changed_paths):
    """Each test once: what lies in a selected folder is not named again."""
    found = {*ALWAYS, *filter(None, map(tests_of, changed_paths))}
    return sorted(path for path in found if not any(path.startswith(f"{other}/") for other in found))


def git_lines(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


if __name__ == "__main__":
    modified = git_lines("diff", "--name-only", *(sys.argv[1:] or ["HEAD"]))
    print(*selection(modified + git_lines("ls-files", "--others", "--exclude-standard")))
