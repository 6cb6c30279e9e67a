"""`python -m returnn_tf.native_ops.gpu` builds the glue, and compares each CUDA kernel with its fallback on the GPU."""

from __future__ import annotations

import sys

from returnn_tf.native_ops import _library
from returnn_tf.native_ops.gpu.placement import DTYPES


def main() -> int:
    """Prints a line for each kernel and type. Returns the exit status."""
    if not (gpu := _library.gpu()):
        print("TensorFlow finds no GPU, or the native ops were not built.", file=sys.stderr)
        return 2
    faults = {(name, dtype): gpu.fault(name, dtype) for name, dtypes in DTYPES.items() for dtype in dtypes}
    for (name, dtype), fault in faults.items():
        print(f"{name:16}{dtype.name:10}{fault or 'agrees with its fallback'}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
