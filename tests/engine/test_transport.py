"""Who can reach a worker. That workers compute the right thing on each transport is in test_distributed.py."""

import ast
import os
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import in_workers
from sockets import OTHER_USER, answers, answers_user, listening_addresses

from returnn_tf.base import UserError
from returnn_tf.cli.launching import free_addresses, tf_config
from returnn_tf.engine.distributed import confinement, transport, tunnel
from returnn_tf.engine.distributed.cluster import Cluster, host_and_port
from returnn_tf.engine.distributed.job_key import shared_key
from returnn_tf.engine.distributed.peers import Peers
from returnn_tf.engine.distributed.tunnel import connect_locally, start_tunnel, tls_context

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

LOOK_AROUND_AFTER_A_STEP = """
import os, pathlib, sockets
from returnn_tf.engine.optim.train_step import TrainStep
earlier = sockets.listening_addresses()
def finish_step(self, finish_step=TrainStep.finish_step):
    finish_step(self)
    users = {os.geteuid(), os.geteuid() or sockets.OTHER_USER}
    found = {
        address: isinstance(address, bytes) and {user for user in users if sockets.answers_user(address, user)}
        for address in sockets.listening_addresses() if address not in earlier
    }
    pathlib.Path(f"sockets{rank}").write_text(repr(list(found.values())))
TrainStep.finish_step = finish_step
"""


def test_workers_on_one_machine_have_no_port_serve_only_their_user_and_use_no_proxy(experiment):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        config = f"os.environ.update(grpc_proxy='http://127.0.0.1:{proxy.getsockname()[1]}', no_proxy='')\n"
        config += "tf_distribute = {'trusted_network': True, 'join_timeout': 100}"  # Trust opens nothing here.
        outcomes = in_workers(2, config + LOOK_AROUND_AFTER_A_STEP)
        assert not select.select([proxy], [], [], 0)[0]
    assert [each.status for each in outcomes] == [0, 0], outcomes
    for rank in range(2):
        assert ast.literal_eval(Path(f"sockets{rank}").read_text()) == [{os.geteuid()}]


@pytest.mark.parametrize("host", ["", "127.0.0.1"])
def test_a_server_that_escapes_confinement_gets_no_port(host):
    with confinement._blocked_port() as port, pytest.raises(OSError, match="in use"):
        socket.create_server((host, port))


@pytest.mark.parametrize(("remote_ranks", "way_out"), [([], "'devices'"), ([1], "'trusted_network'")])
def test_without_the_library_no_worker_starts(experiment, monkeypatch, remote_ranks, way_out):
    monkeypatch.setenv("TF_CONFIG", tf_config(free_addresses(2), 0))
    monkeypatch.setattr(transport, "_remote_ranks", lambda cluster: remote_ranks)
    monkeypatch.setattr(confinement, "_LIBRARY", Path("missing.so"))
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("it has opened a socket"))
    message = experiment.error("tf_distribute = {'join_timeout': 1}")
    assert ("missing.so was not built" in message, way_out in message) == (True, True), message


def test_another_system_is_named(monkeypatch):
    monkeypatch.setattr(confinement, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(UserError, match="needs Linux, and this is darwin"):
        confinement.Confinement()


def test_the_library_says_so_if_it_finds_no_socket_calls_to_replace():
    code = f"import ctypes; exit(bool(ctypes.CDLL({str(confinement._LIBRARY)!r}).rtf_replace_socket_calls()) * 7)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


def test_a_trusted_network_needs_neither_library_nor_key(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_remote_ranks", lambda cluster: [1])
    monkeypatch.setattr(confinement, "_LIBRARY", Path("missing.so"))
    cluster = Cluster(free_addresses(2), 0)
    with transport.open_transport(cluster, tmp_path, is_network_trusted=True) as opened:
        assert host_and_port(cluster.addresses[0]) in listening_addresses()
        with opened.starting_server() as addresses:
            assert addresses == cluster.addresses
            assert host_and_port(cluster.addresses[0]) not in listening_addresses()
    assert not list(tmp_path.iterdir())


def test_a_job_cannot_run_twice(tmp_path):
    arguments = Cluster(free_addresses(2), 0), tmp_path
    with (
        transport.open_transport(*arguments, is_network_trusted=False),
        pytest.raises(UserError, match="running already"),
        transport.open_transport(*arguments, is_network_trusted=False),
    ):
        pass


def test_one_machine_may_go_by_several_names(monkeypatch):
    def remote_ranks(*hosts):
        return transport._remote_ranks(Cluster([f"{host}:{n + 1}" for n, host in enumerate(hosts)], 0))

    assert remote_ranks("localhost", "127.0.0.2", "[::1]", socket.gethostname()) == []

    def unknown_name(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown_name)
    assert remote_ranks("a", "a") == []
    assert remote_ranks("a", "b", "a") == remote_ranks(socket.gethostname(), "b") == [1]


# The key


def test_workers_that_start_at_once_get_one_private_key(tmp_path):
    path = tmp_path / "new" / "key"
    with ThreadPoolExecutor(4) as pool:
        (key,) = set(pool.map(shared_key, [path] * 4))
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)
    assert key != shared_key(tmp_path / "other")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.chmod(0o640),
        lambda path: path.symlink_to(path.rename(path.with_name("elsewhere"))),
        pytest.param(lambda path: os.chown(path, OTHER_USER, -1), marks=needs_root),
    ],
)
def test_a_key_that_others_may_know_is_refused(tmp_path, spoil):
    shared_key(path := tmp_path / "key")
    spoil(path)
    with pytest.raises(UserError, match="the workers' key"):
        shared_key(path)


# The tunnel


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.num_callers += 1
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    """A tunnel whose one route leads to its own port, and so to the echo server behind that."""
    folder = tmp_path_factory.mktemp("keys")
    key, name = shared_key(folder / "key"), f"test/{os.getpid()}"
    with socketserver.ThreadingUnixStreamServer(f"\0{name}/server", Echo) as server:
        server.daemon_threads, server.num_callers = True, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with (
            socket.create_server(("127.0.0.1", 0)) as port,
            socket.create_server(f"\0{name}", family=socket.AF_UNIX) as entrance,
        ):
            address = port.getsockname()
            process = start_tunnel(key, port, f"{name}/server", {entrance: address})
        with process:
            yield SimpleNamespace(folder=folder, key=key, name=name, address=address, server=server, process=process)
            process.kill()
        server.shutdown()


def test_the_tunnel_carries_bytes_both_ways_through_signals_to_stop(loop):
    data = os.urandom(5_000_000)
    with connect_locally(loop.name, 60) as connection, connection.makefile("rb") as replies:
        threading.Thread(target=connection.sendall, args=[data], daemon=True).start()
        start = replies.read(1)
        loop.process.terminate()
        assert start + replies.read(len(data) - 1) == data
    assert answers(connect_locally(loop.name, 60))


def test_the_last_bytes_of_a_worker_arrive_although_it_takes_no_more():
    (worker, local), (peer, far) = socket.socketpair(), socket.socketpair()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    with worker:
        worker.sendall(data := os.urandom(100_000))
    with local, peer, far, far.makefile("rb") as received:
        far.settimeout(60)
        far.sendall(b"too late")
        (relay := threading.Thread(target=tunnel._relay, args=[local, peer], daemon=True)).start()
        assert received.read(len(data)) == data
        relay.join(60)
        assert not relay.is_alive()


def test_only_holders_of_the_key_get_in(loop):
    def gets_in(context):
        connection = socket.create_connection(loop.address, 60)
        return answers(context.wrap_socket(connection) if context else connection)

    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger = tls_context(shared_key(loop.folder / "other"), server_side=False)
    with pytest.raises(ssl.SSLCertVerificationError):  # Nor does a worker talk to a server with another key.
        gets_in(stranger)
    for context in (anonymous, stranger):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    before = loop.server.num_callers
    assert [gets_in(context) for context in (None, anonymous, stranger)] == [False] * 3
    assert gets_in(tls_context(loop.key, server_side=False))
    assert loop.server.num_callers == before + 1


@needs_root
def test_other_users_cannot_enter_the_tunnel(loop):
    assert [answers_user(f"\0{loop.name}", user) for user in (0, OTHER_USER)] == [True, False]


def test_a_worker_with_another_key_is_named_with_the_cause(loop, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_remote_ranks", lambda cluster: [1])
    cluster = Cluster([*free_addresses(1), f"127.0.0.1:{loop.address[1]}"], 0)
    with transport.open_transport(cluster, tmp_path, is_network_trusted=False) as opened, opened._tunnel:
        try:
            with pytest.raises(UserError, match=r"worker 1 .* it lacks the key"):
                Peers(cluster, opened, 60).await_all(0)
        finally:
            opened._tunnel.kill()


def test_a_worker_does_not_talk_to_another_users_socket(loop, monkeypatch):
    monkeypatch.setattr(tunnel, "os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    with pytest.raises(PermissionError, match="belongs to the user"):
        connect_locally(loop.name, 60)


def test_the_tunnel_ends_with_its_worker(loop):
    code = f"""
import os, runpy, socket, sys
start_tunnel = runpy.run_path({tunnel.__file__!r})["start_tunnel"]
print(start_tunnel(sys.stdin.read(), socket.create_server(("127.0.0.1", 0)), "nowhere", {{}}).pid, flush=True)
os.kill(os.getpid(), 9)
"""
    # The tunnel shares the worker's stderr, so this returns only when both have ended.
    done = subprocess.run([sys.executable, "-c", code], input=loop.key, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.strip().isdigit(), done.stderr) == (-9, True, "")
