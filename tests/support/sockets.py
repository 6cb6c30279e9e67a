"""What a process listens on, and whom it answers there."""

import os
import socket
from contextlib import suppress
from pathlib import Path

GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
OTHER_USER = 65534


def listening_addresses():
    """Those of all sockets of this process that take connections."""
    addresses = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # It is closed by now, or is no socket.
            each = socket.socket(fileno=int(descriptor.name))
            try:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    addresses.append(each.getsockname())
            finally:
                each.detach()
    return addresses


def answers(connection):
    with connection:
        try:
            connection.sendall(GRPC_GREETING)
            return bool(connection.recv(1))
        except OSError as error:
            if isinstance(error, TimeoutError):
                raise
            return False


def answers_user(unix_address, user):
    """Whether a process of that user gets an answer. For another user than this one, it needs root."""
    if not (child := os.fork()):
        status = 2
        try:
            os.setuid(user)
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(60)
            connection.connect(unix_address)
            status = int(answers(connection))
        finally:
            os._exit(status)
    return {0: False, 1: True}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
