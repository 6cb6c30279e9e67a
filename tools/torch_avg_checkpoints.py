#!/usr/bin/env python3
"""Average the parameters of several checkpoints, under the name that RETURNN has for .pt files."""

import sys

from returnn_tf.cli.tools.average_checkpoints import main

if __name__ == "__main__":
    sys.exit(main())
