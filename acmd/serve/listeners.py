"""The listening sockets, and the port files by which clients find a TCP one.

The lock does not keep out a daemon that has another `lock_file`. So a socket or port file is replaced only if nobody
listens on it, and is removed at the end only if it is still ours.
"""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    failures: list[Trouble]  # the listeners that could not be opened; the daemon runs without them


def address_text(listener: socket.socket) -> str:
    address = listener.getsockname()
    return str(address) if listener.family == socket.AF_UNIX else f"{address[0]}:{address[1]}"


def _is_bound(path: Path) -> bool:
    """Whether a process has a stream socket at this path.

    A datagram socket is refused with EPROTOTYPE by a live one, and with ECONNREFUSED by a leftover file. Unlike a real
    connection, that cannot make systemd start a service.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(str(path)) == errno.EPROTOTYPE


def _is_port_taken(port_file: Path, inherited: list[socket.socket]) -> bool:
    """Whether another process listens on the TCP port that the file names."""
    try:
        port = int(port_file.read_text())
        if not any(each.family != socket.AF_UNIX and each.getsockname()[1] == port for each in inherited):
            socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    except (ValueError, OverflowError):
        pass
    return False


def _remove_leftovers(run_dir: Path, inherited: list[socket.socket]) -> None:
    """Remove an earlier daemon's sockets and port files, or raise CannotStart if that daemon still runs."""
    ours = {Path(address_text(listener)).name for listener in inherited}
    sockets = [run_dir / name for name in (IB_ACME_SOCKET, LIBRDMACM_SOCKET, CONTROL_SOCKET) if name not in ours]
    # librdmacm trusts a port file, and does not fall back to the unix socket, so a stale one must go too.
    port_files = [run_dir / IB_ACME_PORT_FILE, run_dir / LIBRDMACM_PORT_FILE]
    # ibacm makes librdmacm's socket a link to ib_acme's, which may be one that we inherited.
    in_use = [str(path) for path in sockets if path.resolve().name not in ours and _is_bound(path)]
    in_use += [f"the TCP port in {path}" for path in port_files if _is_port_taken(path, inherited)]
    if in_use:
        raise CannotStart(f"another process already listens on {in_use[0]}; find it with ss -lxtp, and stop it first")
    for path in sockets + port_files:
        path.unlink(missing_ok=True)


def _remove_at_end(stack: ExitStack, path: Path) -> None:
    """Remove the file when the stack closes, unless another daemon has replaced it by then."""

    def identity() -> tuple[int, int]:
        found = path.lstat()
        return found.st_ino, found.st_mtime_ns

    def remove_if_ours() -> None:
        with suppress(FileNotFoundError):
            if identity() == ours:
                path.unlink()

    ours = identity()
    stack.callback(remove_if_ours)


def _listen_unix(stack: ExitStack, path: Path) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    _remove_at_end(stack, path)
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
    (run_dir / IB_ACME_PORT_FILE).write_text(f"{port}\n")
    _remove_at_end(stack, run_dir / IB_ACME_PORT_FILE)
    if to_librdmacm:
        (run_dir / LIBRDMACM_PORT_FILE).symlink_to(IB_ACME_PORT_FILE)
        _remove_at_end(stack, run_dir / LIBRDMACM_PORT_FILE)


@contextmanager
def open_listeners(
    run_dir: Path, options: Options, inherited: list[socket.socket], *, systemd: bool = False, private: bool = False
) -> Iterator[Listeners]:
    """Open the listeners that the options call for, beside the inherited ones, which are always served.

    A `private` daemon takes any free TCP port, and so keeps clear of the one that real programs try.
    """
    mode = "unix" if systemd and options.server_mode else options.server_mode
    public = not options.hide_from_librdmacm
    failures: list[Trouble] = []
    with ExitStack() as stack:
        try:
            _remove_leftovers(run_dir, inherited)
            clients = list(inherited)
            taken = {Path(address_text(listener)).name for listener in inherited}
            for name, wanted in ((IB_ACME_SOCKET, True), (LIBRDMACM_SOCKET, public)):
                if wanted and name not in taken and mode in (None, "unix"):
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
