"""Times the way from a network dict to a graph with initialised variables, here and in upstream RETURNN.

Each side runs in a process of its own, because upstream switches TensorFlow to its version 1 behaviour. Imports and
the first build, in which upstream loads its native ops, are not timed. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import decoders
from timing import format_ms, print_table

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
TARGET = 3.0
LABELS = {"dim": 1000, "sparse": True}


def make_config(model: str, size: int, depth: int) -> dict[str, Any]:
    if model == "Transformer":
        network, data = decoders.transformer(size, depth, 12, 30), LABELS
    else:
        network, data = decoders.attention(size, depth, 12, 30), {"dim": 40}
    return {"network": network, "extern_data": {"data": data, "classes": LABELS}}


def build_ours(options: dict[str, Any], search: bool) -> int:
    """Returns the number of parameters."""
    from returnn_tf.base import Config
    from returnn_tf.base.memory import keep_freed_memory
    from returnn_tf.engine.model import ModelRuntime
    from returnn_tf.network import Mode

    keep_freed_memory()
    model = ModelRuntime(Config(options), None)
    graph = model.resolve(Mode(losses=not search, search=search), ["output"])
    model.compile(graph, lambda run, network: network["output"].raw if search else run.objective(), train=not search)
    return sum(variable.shape.num_elements() for variable in model.store.variables.values())


def build_upstream(options: dict[str, Any], search: bool) -> int:
    import tensorflow as tf
    from returnn.config import Config
    from returnn.log import log
    from returnn.tf.network import TFNetwork

    log.initialize(verbosity=[0])
    tf.get_logger().setLevel("CRITICAL")
    sys.setrecursionlimit(50_000)  # It recurses from the output down through all layers.
    with contextlib.redirect_stdout(io.StringIO()), tf.Graph().as_default(), tf.compat.v1.Session() as session:
        network = TFNetwork(config=Config(options), train_flag=not search, eval_flag=not search, search_flag=search)
        network.construct_from_dict(options["network"])
        if not search:
            network.get_objective()
        network.initialize_params(session)
        return network.get_num_params()


def timed(build: Callable[..., int], options: dict[str, Any], search: bool, cpu_time: bool) -> tuple[float, int]:
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    count = build(options, search)
    return clock() - start, count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--size", type=int, default=512, help="of the layers")
    parser.add_argument("--tiny", action="store_true", help="one small layer, to try the script")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy with other work")
    arguments = parser.parse_args()
    pool = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    rows, missed = [], False
    with pool() as ours, pool() as upstream:

        def measure(options: dict[str, Any], search: bool) -> list[float]:
            sides = [(ours, build_ours), (upstream, build_upstream)]
            results = [side.submit(timed, build, options, search, arguments.cpu_time).result() for side, build in sides]
            if len({count for _, count in results}) > 1:
                raise SystemExit(f"the numbers of parameters differ: {results}")
            return [seconds for seconds, _ in results]

        measure(make_config("BLSTM attention", 8, 1), False)
        for model, depth in [("Transformer", 12), ("BLSTM attention", 6)]:
            size, depth = (8, 1) if arguments.tiny else (arguments.size, depth)
            for search in (False, True):
                rounds = [measure(make_config(model, size, depth), search) for _ in range(arguments.rounds)]
                best_ours, best_upstream = map(min, zip(*rounds, strict=True))
                missed |= best_upstream / best_ours < TARGET
                name = f"{model}, {depth} layers of {size}, {'search' if search else 'training'}"
                rows.append([name, format_ms(best_ours), format_ms(best_upstream), f"{best_upstream / best_ours:.1f}"])
    print_table(["network", "returnn_tf, ms", "upstream, ms", f"speed-up (target {TARGET:.0f})"], rows)
    return int(missed and not arguments.tiny)


if __name__ == "__main__":
    sys.exit(main())
