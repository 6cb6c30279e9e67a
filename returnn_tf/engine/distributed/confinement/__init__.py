"""Keep TensorFlow's server off the network. It runs any graph that it is sent, and asks nobody who they are."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from returnn_tf.base import UserError

__all__ = ["Confinement"]

_LIBRARY = Path(__file__).with_name("libreturnn_tf_confinement.so")
_FIRST_HOST = ipaddress.IPv4Address("127.84.0.1")  # TensorFlow knows worker n by this address + n.


class Confinement:
    """Makes TensorFlow use Unix sockets in place of TCP, and talk to this user's processes only. See redirect.cc.

    TensorFlow must have been imported. If it cannot be confined, the constructor raises a `UserError`.
    """

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise _refusal(f"that needs Linux, and this is {sys.platform}")
        if not _LIBRARY.exists():
            cause = f"{_LIBRARY.name} was not built when returnn_tf was installed"
            raise _refusal(cause, "Install g++ or clang++, and reinstall.")
        try:
            self._library = ctypes.CDLL(str(_LIBRARY))
        except OSError as error:
            raise _refusal(str(error), "Reinstall returnn_tf on this machine.") from error
        self._library.rtf_replace_socket_calls.restype = ctypes.c_char_p
        if cause := self._library.rtf_replace_socket_calls():
            raise _refusal(cause.decode())

    @contextmanager
    def starting_server(self, listener: socket.socket, socket_names: Sequence[str]) -> Iterator[list[str]]:
        """Yield the workers' addresses for TensorFlow, whose server must start within the block.

        It will serve on the Unix socket `listener`, and find worker n at the abstract socket `socket_names[n]`.
        """
        count = len(socket_names)
        hosts = [str(_FIRST_HOST + rank) for rank in range(count)]
        # gRPC would send everything to the machine's HTTP proxy, if it has one.
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join([*hosts, exempt] if exempt else hosts)  # noqa: SIM112
        self._library.rtf_route(int(_FIRST_HOST), count, (ctypes.c_char_p * count)(*map(str.encode, socket_names)))
        # Should a build of TensorFlow get past our `bind`, the system refuses it the port, because we hold that.
        with _blocked_port() as port:
            self._library.rtf_serve_on(listener.fileno())
            try:
                yield [f"{host}:{port}" for host in hosts]
            finally:
                self._library.rtf_serve_on(-1)


@contextmanager
def _blocked_port() -> Iterator[int]:
    """A port that nothing can listen on, on any interface. It is bound but takes no connections."""
    has_ipv6 = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if has_ipv6 else socket.AF_INET) as holder:
        if has_ipv6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _refusal(cause: str, hint: str | None = None) -> UserError:
    return UserError(f"cannot keep TensorFlow's server off the network: {cause}.", hint)
