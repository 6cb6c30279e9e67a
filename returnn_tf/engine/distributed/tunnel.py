"""A worker's tunnel: it carries TensorFlow's connections to and from other machines, over mutually authenticated TLS.

It is a process of its own, because TensorFlow holds Python's lock while it waits for the other workers. It runs as a
script and imports only the standard library, so it starts at once and needs little memory. Each connection has a
thread, in which OpenSSL works without the lock. That is faster than asyncio's streams.
"""

from __future__ import annotations

import functools
import json
import os
import select
import selectors
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

__all__ = ["connect_locally", "start_tunnel", "tls_context"]

_BUFFER_BYTES = 1 << 18
_HANDSHAKE_SECONDS = 20.0
_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 3.0


def tls_context(key: str, *, server_side: bool) -> ssl.SSLContext:
    """Shows the certificate in `key`, a PEM text with its private key, and accepts only peers that show the same."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    with tempfile.TemporaryFile("w") as file:  # OpenSSL wants a path. This file has no name that could be left behind.
        file.write(key)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context


def connect_locally(name: str, timeout: float) -> socket.socket:
    """A connection to the abstract Unix socket `name`, which must be this user's."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(f"\0{name}")
        _require_own_user(connection)
    except OSError:
        connection.close()
        raise
    return connection


def _require_own_user(connection: socket.socket) -> None:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    if user != os.geteuid():
        raise PermissionError(f"its socket belongs to the user {user}")


def start_tunnel(
    key: str, port: socket.socket, server: str, routes: Mapping[socket.socket, tuple[str, int]]
) -> subprocess.Popen[bytes]:
    """Start the process. It takes copies of the listening sockets, and ends when this process has ended.

    Holders of `key` who connect to `port` get through to the abstract Unix socket `server`. This user's connections to
    a Unix socket among the `routes` go to its host and port.
    """
    descriptors = [port.fileno(), *(entrance.fileno() for entrance in routes)]
    settings = {
        "worker": os.getpid(),
        "key": key,
        "port": port.fileno(),
        "server": server,
        "routes": [(entrance.fileno(), *address) for entrance, address in routes.items()],
    }
    with tempfile.TemporaryFile("w+") as file:  # Other users can read a command line.
        json.dump(settings, file)
        file.seek(0)
        command = [sys.executable, "-I", "-S", __file__]
        return subprocess.Popen(command, stdin=file, stdout=subprocess.DEVNULL, pass_fds=descriptors)


def _serve(worker: int, key: str, port: int, server: str, routes: list[tuple[int, str, int]]) -> None:
    as_server, as_client = tls_context(key, server_side=True), tls_context(key, server_side=False)

    def let_in(connection: socket.socket) -> None:
        with (
            suppress(OSError),  # Workers notice that a connection has closed, and report it themselves.
            as_server.wrap_socket(_prepared(connection), server_side=True) as peer,
            connect_locally(server, _HANDSHAKE_SECONDS) as local,
        ):
            _relay(local, peer)

    def let_out(address: tuple[str, int], local: socket.socket) -> None:
        with suppress(OSError), local:
            _require_own_user(local)
            with as_client.wrap_socket(_prepared(socket.create_connection(address, _HANDSHAKE_SECONDS))) as peer:
                _relay(local, peer)

    handlers = {socket.socket(fileno=fd): functools.partial(let_out, (host, number)) for fd, host, number in routes}
    with selectors.DefaultSelector() as selector:
        for listener, handler in {socket.socket(fileno=port): let_in, **handlers}.items():
            listener.setblocking(False)
            selector.register(listener, selectors.EVENT_READ, (listener, handler))
        while os.getppid() == worker:
            for ready, _ in selector.select(_POLL_SECONDS):
                listener, handler = ready.data
                try:
                    threading.Thread(target=handler, args=[listener.accept()[0]], daemon=True).start()
                except (OSError, RuntimeError):  # Out of descriptors or threads. The open connections must go on.
                    time.sleep(_POLL_SECONDS)
        for each in selector.get_map().values():
            each.data[0].close()
    # The worker's last bytes may still be on their way.
    deadline = time.monotonic() + _DRAIN_SECONDS
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(_HANDSHAKE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def _relay(local: socket.socket, peer: socket.socket) -> None:
    """Copy both ways until one side closes. One thread does both, because a TLS connection is not thread-safe."""
    local.setblocking(False)
    peer.setblocking(False)
    directions = [_Direction(local, peer), _Direction(peer, local)]
    while directions and not any(direction.has_ended for direction in directions):
        awaited: dict[socket.socket, int] = {}
        can_go_on = False
        for direction in list(directions):
            try:
                if wait := direction.advance():
                    awaited[wait[0]] = awaited.get(wait[0], 0) | wait[1]
                else:
                    can_go_on = True
            except OSError:  # Its sink has closed, but may have sent bytes before that the other direction must carry.
                directions.remove(direction)
                can_go_on = True
        if not can_go_on:
            poll = select.poll()
            for connection, events in awaited.items():
                poll.register(connection, events)
            poll.poll()


class _Direction:
    """Copies from one socket to another without blocking."""

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source, sink
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._unsent = self._buffer[:0]
        self._is_source_closed = False

    @property
    def has_ended(self) -> bool:
        return self._is_source_closed and not self._unsent

    def advance(self) -> tuple[socket.socket, int] | None:
        """Copy up to a buffer's worth. Returns the socket and the `poll` event to wait for, or None to go on."""
        awaited = None if self._unsent else self._fill()
        try:
            while self._unsent:
                self._unsent = self._unsent[self._sink.send(self._unsent) :]
        except (BlockingIOError, ssl.SSLWantWriteError):
            return self._sink, select.POLLOUT
        except ssl.SSLWantReadError:
            return self._sink, select.POLLIN
        return awaited

    def _fill(self) -> tuple[socket.socket, int] | None:
        size, awaited = 0, None
        try:
            while size < len(self._buffer) and not self._is_source_closed:  # TLS gives 16 KiB at a time.
                count = self._source.recv_into(self._buffer[size:])
                size, self._is_source_closed = size + count, not count
        except (BlockingIOError, ssl.SSLWantReadError):
            awaited = self._source, select.POLLIN
        except ssl.SSLWantWriteError:
            awaited = self._source, select.POLLOUT
        except OSError:
            self._is_source_closed = True
        self._unsent = self._buffer[:size]
        return awaited


if __name__ == "__main__":
    # Schedulers and Ctrl-C signal all processes of a job. The worker needs its tunnel to save and stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _serve(**json.load(sys.stdin))
