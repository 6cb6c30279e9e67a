"""Record upstream's results for the parity cases. Run it where upstream RETURNN is installed (the extra `bench`).

python tests/parity/record.py [CASE...]
"""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from parity_cases import CASES, FOLDER, START, read_results, write_config


def record(case, scratch):
    target = FOLDER / "recorded" / case
    target.mkdir(parents=True, exist_ok=True)
    # Outside training, the answer for a sequence is the one that upstream gives it alone.
    for task, settings in [("train", {}), (CASES[case], {"max_seqs": 1, "forward_batch_size": 1})]:
        config = write_config(case, task, scratch, **settings)
        subprocess.run([sys.executable, "-m", "returnn", config], cwd=scratch, check=True)
        np.savez_compressed(target / f"{task}.npz", **read_results(task, scratch))
    for name in START:
        shutil.copyfile(scratch / name, target / name)
    versions = [f"{package} {importlib.metadata.version(package)}\n" for package in ("returnn", "tensorflow")]
    (target / "versions.txt").write_text("".join(versions))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            record(case, Path(scratch))
