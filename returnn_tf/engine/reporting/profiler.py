"""`store_tf_profile`: where the time of some steps goes."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.engine.checkpoints.files import file_error_cause

__all__ = ["Profiler"]

_WARM_UP, _STEPS, _ROWS = 2, 10, 15


class Profiler:
    """Records the steps 3 to 12 of a pass. Call `step` after each, and `close` at the end."""

    def __init__(self, config: Config) -> None:
        self._folder = Path(str(config.settings.tf_log_dir or "profile")) if config.settings.store_tf_profile else None
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._folder and self._steps == _WARM_UP:
            options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=0)
            tf.profiler.experimental.start(str(self._folder), options)
        elif self._steps == _WARM_UP + _STEPS:
            self.close()

    def close(self) -> None:
        """Write the trace, and log the ops and layers that took longest. Nothing is recorded after this."""
        if not self._folder or self._steps < _WARM_UP:
            return
        folder, self._folder = self._folder, None
        try:
            tf.profiler.experimental.stop()
        except tf.errors.OpError as error:
            raise UserError(f"cannot write the profile: {file_error_cause(error)}.", where=repr(str(folder))) from error
        trace = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.parent.name)
        totals = {kind: collections.Counter[str]() for kind in ("op", "layer")}
        for node, op, picoseconds in _kernel_times(trace):
            totals["op"][op] += picoseconds
            totals["layer"][re.sub(r"^gradients\w*/|(/while|/body|/_\d+)\b|/[^/]*$", "", node).partition("/")[0]] += (
                picoseconds
            )
        for kind, times in totals.items():
            rows = (f"\n{time / times.total():7.1%}  {name}" for name, time in times.most_common(_ROWS))
            log.log(RESULT, "time in kernels, by %s:%s", kind, "".join(rows))
        log.log(RESULT, "TensorBoard's profiler shows the whole trace, %s", trace)


def _kernel_times(trace: Path) -> Iterator[tuple[str, str, int]]:
    """The events that are called "<node>:<op>", except for loops and calls, whose time is that of others."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    for plane in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes:
        names = {key: re.fullmatch(r"([^\s:]+):(\w+)", meta.name) for key, meta in plane.event_metadata.items()}
        for event in (event for line in plane.lines for event in line.events):
            if (name := names[event.metadata_id]) and not re.search("While|Call|If$|Iterator|PyFunc", name[2]):
                yield name[1], name[2], event.duration_ps
