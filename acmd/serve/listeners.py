"""The listening sockets and the files by which clients find them."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from acmd.config.options import Options
from acmd.host.os.process import CannotStart
from acmd.host.os.sockets import prepare_tcp_owners
from acmd.serve.connection import IB_ACME_SOCKET, LIBRDMACM_SOCKET
from acmd.wire.control.protocol import CONTROL_SOCKET
from acmd.wire.text import Trouble

IB_ACME_PORT_FILE = "ibacm-tcp.port"
LIBRDMACM_PORT_FILE = "ibacm.port"
_BACKLOG = 16384  # the kernel lowers it to net.core.somaxconn


class Listeners(NamedTuple):
    clients: list[socket.socket]
    control: socket.socket
    metrics: socket.socket | None
    failures: list[Trouble]  # what could not be opened, and is done without


def address_text(listener: socket.socket) -> str:
    address = listener.getsockname()
    return str(address) if listener.family == socket.AF_UNIX else f"{address[0]}:{address[1]}"


def _listen_unix(stack: ExitStack, path: Path) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    path.unlink(missing_ok=True)  # we hold the lock, so it is a leftover
    listener.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(0o666)
    listener.listen(_BACKLOG)
    return listener


def _listen_tcp(stack: ExitStack, host: str, port: int, failures: list[Trouble]) -> socket.socket | None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return stack.enter_context(socket.create_server((host, port), family=family, backlog=_BACKLOG))
    except OSError as error:
        failures.append(Trouble(f"cannot listen on {host}:{port}: {error.strerror}", "find its user with ss -ltnp"))
        return None


def _publish_port(stack: ExitStack, run_dir: Path, port: int, *, to_librdmacm: bool) -> None:
    for name in (IB_ACME_PORT_FILE, LIBRDMACM_PORT_FILE):
        stack.callback((run_dir / name).unlink, missing_ok=True)
    (run_dir / IB_ACME_PORT_FILE).write_text(f"{port}\n")
    if to_librdmacm:
        (run_dir / LIBRDMACM_PORT_FILE).symlink_to(IB_ACME_PORT_FILE)


@contextmanager
def open_listeners(
    run_dir: Path, options: Options, inherited: list[socket.socket], *, systemd: bool = False, private: bool = False
) -> Iterator[Listeners]:
    """What systemd passed is always served. `private` keeps clear of the TCP port that real programs try."""
    mode = "unix" if systemd and options.server_mode else options.server_mode
    public = not options.hide_from_librdmacm
    failures: list[Trouble] = []
    with ExitStack() as stack:
        try:
            # librdmacm trusts a port file, and does not fall back to the unix socket.
            for name in (IB_ACME_PORT_FILE, LIBRDMACM_PORT_FILE):
                (run_dir / name).unlink(missing_ok=True)
            clients = list(inherited)
            taken = {Path(address_text(listener)).name for listener in inherited}
            for name, wanted in ((IB_ACME_SOCKET, True), (LIBRDMACM_SOCKET, public)):
                if name not in taken:
                    (run_dir / name).unlink(missing_ok=True)
                    if wanted and mode in (None, "unix"):
                        clients.append(_listen_unix(stack, run_dir / name))
            has_tcp = any(listener.family != socket.AF_UNIX for listener in inherited)
            if not has_tcp and (mode in ("loop", "open") or (mode is None and public)):
                host = "0.0.0.0" if mode == "open" and not private else "127.0.0.1"
                if tcp := _listen_tcp(stack, host, 0 if private else options.server_port, failures):
                    clients.append(tcp)
                    if mode or private:
                        _publish_port(stack, run_dir, tcp.getsockname()[1], to_librdmacm=public and not private)
            if not clients:
                raise CannotStart(failures[0])
            control = _listen_unix(stack, run_dir / CONTROL_SOCKET)
        except OSError as error:
            raise CannotStart(f"cannot listen in {run_dir}: {error.strerror or error}") from None
        metrics = None
        if options.metrics_port:
            metrics = _listen_tcp(stack, options.metrics_address, options.metrics_port, failures)
        for listener in clients:
            listener.setblocking(False)
            if listener.family != socket.AF_UNIX:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # its connections inherit this
                prepare_tcp_owners()
        yield Listeners(clients, control, metrics, failures)
