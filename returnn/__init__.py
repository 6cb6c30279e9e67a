"""Lets a job manager `import returnn` from a checkout. No install has this folder. See docs/guide/sisyphus.md."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "returnn_tf/compat/handover.py"))["hand_over"](__file__)
