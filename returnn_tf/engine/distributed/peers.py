"""Whether the other workers are there. Left to itself, TensorFlow can wait for a lost one without end."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.log import log, log_stacks
from returnn_tf.base.stalls import waiting_for
from returnn_tf.engine.distributed.cluster import Cluster
from returnn_tf.engine.distributed.transport import Transport

__all__ = ["Peers"]

_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # A live gRPC server answers it, however busy Python is.
_LINK_ERRORS = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError, tf.errors.InternalError
_SECONDS_PER_ROUND = 1.0
_HANDSHAKE_SECONDS = 3.0
_LINGER_SECONDS = 3 * _SECONDS_PER_ROUND


class Peers:
    """A worker counts as lost if it refuses connections, or has been silent for `timeout` seconds."""

    def __init__(self, cluster: Cluster, transport: Transport, timeout: float) -> None:
        self._cluster = cluster
        self._transport = transport
        self._timeout = timeout
        self._others = [rank for rank in range(len(cluster.addresses)) if rank != cluster.rank]

    def await_all(self, seconds: float) -> None:
        """Return once each of the others has taken a connection."""
        deadline, missing, has_warned = time.monotonic() + seconds, self._others, False
        with waiting_for("the other workers to start"):
            while failures := {rank: error for rank in missing if (error := self._connection_error(rank))}:
                missing = list(failures)
                if time.monotonic() > deadline:
                    error = failures[missing[0]]
                    message = f"{self._names(missing)} did not start within {seconds:.0f} s: {error.strerror or error}."
                    hint = "See its log, check TF_CONFIG and the firewall, or raise 'join_timeout' in tf_distribute."
                    raise UserError(message, hint)
                for rank, error in failures.items():
                    # It may be left over from an earlier run, and about to end.
                    if isinstance(error, PermissionError) and not has_warned:
                        log.warning("%s does not belong to this job: %s.", self._cluster.name(rank), error)
                        has_warned = True
                time.sleep(0.2)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """If a worker is lost, name it: in place of the block's error or, if the block hangs, before a hard exit."""
        ended = threading.Event()
        losses: list[UserError] = []

        def watch() -> None:
            while not ended.wait(_SECONDS_PER_ROUND):
                if loss := self._loss():
                    losses.append(loss)
                    if not ended.wait(_LINGER_SECONDS):
                        log.error("%s", loss)
                        log_stacks()
                        os._exit(2)

        threading.Thread(target=watch, name="peer watch", daemon=True).start()
        try:
            yield
        except (tf.errors.OpError, UserError) as error:
            ended.set()
            is_from_op = isinstance(error, tf.errors.OpError) or isinstance(error.__cause__, _LINK_ERRORS)
            if is_from_op and (loss := losses[0] if losses else self._loss()):
                time.sleep(_LINGER_SECONDS)  # or the rest might take this worker for the cause
                raise loss from error
            raise
        finally:
            ended.set()

    def _loss(self) -> UserError | None:
        answers: dict[int, bool] = {}
        probes = [threading.Thread(target=self._ask, args=(rank, answers), daemon=True) for rank in self._others]
        for probe in probes:
            probe.start()
        for probe in probes:
            probe.join()
        if lost := [rank for rank in self._others if not answers[rank]]:
            hint = "Its log has the cause. The same command goes on from the last saved state."
            return UserError(f"{self._names(lost)} failed, was killed or cannot be reached.", hint)
        return None

    def _ask(self, rank: int, answers: dict[int, bool]) -> None:
        try:
            with self._transport.connect(rank, self._timeout) as connection:
                connection.sendall(_GREETING)
                answers[rank] = bool(connection.recv(1))
        except OSError:
            answers[rank] = False

    def _connection_error(self, rank: int) -> OSError | None:
        try:
            self._transport.connect(rank, _HANDSHAKE_SECONDS).close()
        except OSError as error:
            return error
        return None

    def _names(self, ranks: Iterable[int]) -> str:
        return " and ".join(map(self._cluster.name, ranks))
