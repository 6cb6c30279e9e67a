"""How workers reach each other, and how everybody else is kept out. docs/guide/clusters.md has the picture."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from returnn_tf.base import UserError
from returnn_tf.base.log import log
from returnn_tf.engine.distributed.cluster import Cluster, host_and_port
from returnn_tf.engine.distributed.confinement import Confinement
from returnn_tf.engine.distributed.job_key import shared_key
from returnn_tf.engine.distributed.tunnel import connect_locally, start_tunnel, tls_context

__all__ = ["Transport", "is_one_machine", "open_transport"]

_OTHER_PORT = "Choose another port in TF_CONFIG, or with 'port' in tf_distribute."


class Transport(Protocol):
    """From its construction on, the other workers can connect to this one. Nothing answers until the server runs."""

    def connect(self, rank: int, timeout: float) -> socket.socket:
        """A connection to the server of that worker. It raises an `OSError` if the worker is not there."""

    def starting_server(self) -> AbstractContextManager[list[str]]:
        """Yields the workers' addresses for TensorFlow, which must start its server and join them within the block."""


@contextmanager
def open_transport(cluster: Cluster, key_folder: Path, *, is_network_trusted: bool) -> Iterator[Transport]:
    """The transport for this cluster. If it cannot be made safe, a `UserError` says why before any port is open."""
    remote_ranks = _remote_ranks(cluster)
    with ExitStack() as cleanup:
        if remote_ranks and is_network_trusted:
            yield _OpenTransport(cluster, cleanup)
            return
        try:
            confinement = Confinement()
        except UserError as error:
            if remote_ranks:
                way_out = "If only trusted people can reach these machines, set 'trusted_network' in tf_distribute."
            else:
                way_out = "One process can use several devices without a server: see 'devices' in tf_distribute."
            error.hint = f"{error.hint or ''}\n{way_out}".strip()
            raise
        yield _PrivateTransport(cluster, confinement, remote_ranks, key_folder, cleanup)


class _PrivateTransport:
    """TensorFlow has only Unix sockets. To and from the `remote_ranks`, a tunnel carries their traffic."""

    def __init__(
        self, cluster: Cluster, confinement: Confinement, remote_ranks: list[int], key_folder: Path, cleanup: ExitStack
    ) -> None:
        self._cluster, self._confinement, self._remote_ranks = cluster, confinement, remote_ranks
        self._key_path = key_folder / f".returnn_tf.{cluster.identity}.key"
        self._listener = cleanup.enter_context(self._unix_listener(cluster.rank))
        if remote_ranks:
            self._open_tunnel()

    def connect(self, rank: int, timeout: float) -> socket.socket:
        if rank not in self._remote_ranks:
            return connect_locally(self._socket_name(rank), timeout)
        with socket.create_connection(host_and_port(self._cluster.addresses[rank]), timeout) as connection:
            try:
                return self._tls.wrap_socket(connection)
            except ssl.SSLCertVerificationError as error:
                cause = f"it lacks the key {str(self._key_path)!r}, so it has another folder or another list of workers"
                raise PermissionError(cause) from error

    @contextmanager
    def starting_server(self) -> Iterator[list[str]]:
        names = [self._socket_name(rank) for rank in range(len(self._cluster.addresses))]
        with self._listener, self._confinement.starting_server(self._listener, names) as addresses:
            yield addresses
        if self._remote_ranks:
            with suppress(OSError):  # All workers have read it, and another may have been first to remove it.
                self._key_path.unlink()

    def _open_tunnel(self) -> None:
        key = shared_key(self._key_path)
        try:
            self._tls = tls_context(key, server_side=False)
        except ssl.SSLError as error:
            raise UserError("it is damaged.", "Delete it.", f"the workers' key {str(self._key_path)!r}") from error
        with ExitStack() as sockets:
            routes = {
                sockets.enter_context(self._unix_listener(rank)): host_and_port(self._cluster.addresses[rank])
                for rank in self._remote_ranks
            }
            port = sockets.enter_context(_tcp_listener(self._cluster))
            # It lasts as long as this process, because TensorFlow takes leave of the other workers at its exit.
            self._tunnel = start_tunnel(key, port, self._socket_name(self._cluster.rank), routes)

    def _socket_name(self, rank: int) -> str:
        """Where this worker finds that one: at its server, or at an entrance of this worker's tunnel."""
        name = f"returnn_tf/{os.geteuid()}/{self._cluster.identity}/{rank}"
        return f"{name}/from/{self._cluster.rank}" if rank in self._remote_ranks else name

    def _unix_listener(self, rank: int) -> socket.socket:
        """An abstract socket: like a port, it needs no shared folder, and ends with its process however that ends."""
        try:
            return socket.create_server(f"\0{self._socket_name(rank)}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        except OSError as error:
            message = f"cannot listen as {self._cluster.name(self._cluster.rank)}: {os.strerror(error.errno or 0)}."
            raise UserError(message, f"Is this job running already? {_OTHER_PORT}") from error


class _OpenTransport:
    """TensorFlow's own TCP, for a network that the config declares trusted."""

    def __init__(self, cluster: Cluster, cleanup: ExitStack) -> None:
        if not cluster.rank:
            log.warning("with 'trusted_network', whoever can reach the workers' ports can run code as you.")
        self._cluster = cluster
        self._placeholder = cleanup.enter_context(_tcp_listener(cluster))

    def connect(self, rank: int, timeout: float) -> socket.socket:
        return socket.create_connection(host_and_port(self._cluster.addresses[rank]), timeout)

    @contextmanager
    def starting_server(self) -> Iterator[list[str]]:
        self._placeholder.close()
        yield self._cluster.addresses


def _tcp_listener(cluster: Cluster) -> socket.socket:
    host, port = host_and_port(cluster.addresses[cluster.rank])
    # Others may know this machine by an address that its own name does not resolve to here.
    host = host if host.startswith("127.") else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except OSError as error:
        raise UserError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}.", _OTHER_PORT) from error


def is_one_machine(cluster: Cluster) -> bool:
    return not _remote_ranks(cluster)


def _remote_ranks(cluster: Cluster) -> list[int]:
    """The workers on other machines. One machine may go by several names."""
    hosts = [host_and_port(address)[0] for address in cluster.addresses]
    local = {own := hosts[cluster.rank]}
    # If this worker's own name is not known to be local, its neighbours cannot tell either, and expect TLS.
    if set(hosts) != local and _is_this_machine(own):
        local |= set(filter(_is_this_machine, set(hosts)))
    return [rank for rank, host in enumerate(hosts) if host not in local]


def _is_this_machine(host: str) -> bool:
    if host.lower() == socket.gethostname().lower():
        return True
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return False  # A scheduler may add the name only when that worker starts.
    for family, kind, _, _, address in candidates:
        if (ip := ipaddress.ip_address(address[0])).is_loopback or ip.is_unspecified:
            return True
        # Connecting a UDP socket sends nothing. Only the route to one of this machine's addresses starts at its end.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            if probe.getsockname()[0] == address[0]:
                return True
    return False
