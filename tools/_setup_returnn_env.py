"""Scripts that were written for RETURNN's `tools` and `demos` import this first, so that `import returnn` works."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
