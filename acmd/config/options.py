"""Every option of ibacm_opts.cfg, declared once. The reader, the sample file and the manual derive from this."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, NamedTuple

from acmd.config.lines import Problems, read_words, surplus
from acmd.config.values import (
    FILE,
    IP_ADDRESS,
    LOG_TARGET,
    MILLISECONDS,
    MINUTES,
    MTU,
    PROVIDER,
    RATE,
    SWITCH,
    SWITCH_OR_ALWAYS,
    BadValue,
    Kind,
    keyword,
    number,
    one_of,
)


class Effect(Enum):
    """When a changed value takes effect."""

    AT_RELOAD = auto()
    RESTARTS_PORTS = auto()
    AT_RESTART = auto()
    NEVER = auto()


AT_RELOAD = Effect.AT_RELOAD
RESTARTS_PORTS = Effect.RESTARTS_PORTS
AT_RESTART = Effect.AT_RESTART
NEVER = Effect.NEVER


@dataclass(frozen=True)
class Option:
    """The declaration of one option."""

    name: str
    kind: Kind
    default: str | None  # as it would stand in the file
    effect: Effect
    meaning: str


class OptionSource(NamedTuple):
    """An option's value as it is written, and where. Without a file it is the default."""

    text: str | None  # None: unset
    file: Path | None = None
    line: int | None = None


def _option(name: str, kind: Kind, default: str | None, effect: Effect, meaning: str) -> Any:
    value = None if default is None else kind.read(default)
    return field(default=value, metadata={"option": Option(name, kind, default, effect, meaning)})


_PORT = number(1, 65535)
_DEPTH = number(1, 16384)


@dataclass(frozen=True)
class Options:
    """The value of each option, in the units that the daemon uses."""

    log_file: str | None = _option(
        "log_file", LOG_TARGET, None, AT_RELOAD,
        "Where the log goes. Unset: the journal under systemd, otherwise /var/log/ibacm.log.",
    )  # fmt: skip
    log_level: int = _option(
        "log_level", number(0, 2), "0", AT_RELOAD,
        "0 logs state changes and faults, 1 adds set-up detail, 2 adds each lookup that is not a cache hit.",
    )  # fmt: skip
    lock_file: Path = _option(
        "lock_file", FILE, "/run/ibacm.pid", AT_RESTART,
        "The lock and pid file. It is ibacm's, so that the two never run together.",
    )  # fmt: skip
    server_mode: Literal["unix", "loop", "open"] | None = _option(
        "server_mode", keyword("unix", "loop", "open"), None, AT_RESTART,
        "Listen only on the unix sockets, only on TCP at 127.0.0.1, or only on TCP at every address. "
        "Unset: the unix sockets and 127.0.0.1. Under systemd any value means unix, and the socket unit's listeners "
        "are always served.",
    )  # fmt: skip
    server_port: int = _option("server_port", _PORT, "6125", AT_RESTART, "The TCP port for clients.")
    hide_from_librdmacm: bool = _option(
        "acme_plus_kernel_only", SWITCH, "no", AT_RESTART, "Serve ib_acme and the kernel, but not librdmacm."
    )
    timeout_s: float = _option(
        "timeout", MILLISECONDS, "2000", RESTARTS_PORTS,
        "The longest wait for a reply from a peer or the SA before asking again. An SA request is resent sooner at "
        "first, with back-off, and is given up after timeout x (retries + 1).",
    )  # fmt: skip
    retries: int = _option(
        "retries", number(0, 100), "2", RESTARTS_PORTS,
        "How often a peer is asked again. With timeout, it also sets how long an SA request is resent.",
    )  # fmt: skip
    sa_depth: int = _option(
        "sa_depth", _DEPTH, "128", RESTARTS_PORTS,
        "The most path queries in flight on a port. The number starts at 1, and grows while that adds little to the "
        "SA's queue. 1, which ibacm's generator writes, means the default.",
    )  # fmt: skip
    sa_transport: Literal["auto", "verbs", "umad"] = _option(
        "sa_transport", keyword("auto", "verbs", "umad"), "auto", RESTARTS_PORTS,
        "How single requests reach the SA: a verbs queue pair, libibumad, or the first of these that the SA answers.",
    )  # fmt: skip
    recv_depth: int = _option(
        "recv_depth", _DEPTH, "1024", RESTARTS_PORTS, "Receive buffers for peers' messages, for each endpoint."
    )
    addr_prot: Literal["acm", "sa"] = _option(
        "addr_prot", keyword("acm", "sa"), "acm", RESTARTS_PORTS,
        "Where to ask for an IP address that ARP does not find: the ACM multicast group, or the SA's service records "
        "(ATS), in which case this node publishes its own there.",
    )  # fmt: skip
    addr_timeout_s: float = _option(
        "addr_timeout", MINUTES, "1440", RESTARTS_PORTS,
        "How long a peer's address is used before it is confirmed again. It can only shorten the usual time, "
        "and not below 5 s.",
    )  # fmt: skip
    route_prot: Literal["sa", "acm"] = _option(
        "route_prot", keyword("sa", "acm"), "sa", RESTARTS_PORTS,
        "Where the path to a peer found by multicast comes from: the SA, or the multicast group's parameters. "
        "acm is right only where all routes are reversible and the group's SL suits unicast.",
    )  # fmt: skip
    route_timeout_s: float = _option(
        "route_timeout", MINUTES, "-1", RESTARTS_PORTS,
        "A path is dropped this long after the SA gave it, but not within 5 s. -1 means its usual lifetime, after "
        "which a path in use is asked of the SA again.",
    )  # fmt: skip
    loopback_prot: Literal["local", "none"] = _option(
        "loopback_prot", keyword("local", "none"), "local", RESTARTS_PORTS,
        "A port's path to itself comes from the SA. With local it is built here while the SA is silent, for an own "
        "name, and for an own IP address where QoS is off and the port is a full member.",
    )  # fmt: skip
    min_mtu_code: int = _option(
        "min_mtu", MTU, "2048", RESTARTS_PORTS, "The multicast group's MTU in bytes. All peers must agree."
    )
    min_rate_code: int = _option(
        "min_rate", RATE, "10", RESTARTS_PORTS, "The multicast group's rate in Gb/s. All peers must agree."
    )
    route_preload: bool = _option(
        "route_preload", one_of({"none": False, "opensm_full_v1": True}, {"no": False, "full_opensm_v1": True}),
        "none", RESTARTS_PORTS,
        "Load the default partition's paths from route_data_file when a port first comes up.",
    )  # fmt: skip
    route_data_file: Path = _option(
        "route_data_file", FILE, "/etc/rdma/ibacm_route.data", RESTARTS_PORTS, "The output of OpenSM's dump_pr plug-in."
    )
    addr_preload: bool = _option(
        "addr_preload", one_of({"none": False, "acm_hosts": True}, {"no": False}), "none", AT_RELOAD,
        "Take peers' GIDs from addr_data_file.",
    )  # fmt: skip
    addr_data_file: Path = _option(
        "addr_data_file", FILE, "/etc/rdma/ibacm_hosts.data", AT_RELOAD, "The hosts file: an address and a GID a line."
    )
    ips_in_address_file: bool = _option(
        "support_ips_in_addr_cfg", SWITCH, "no", AT_RELOAD, "Accept IP addresses in ibacm_addr.cfg."
    )
    qos_refuse_librdmacm: bool = _option(
        "qos_refuse_librdmacm", SWITCH, "yes", RESTARTS_PORTS,
        "Where the SA has a QoS policy, send librdmacm's requests on to the kernel, which asks with the service ID. "
        "With no, they get the SA's path for no service, which is wrong if the policy names their service.",
    )  # fmt: skip
    getaddrinfo_paths: bool = _option(
        "getaddrinfo_paths", SWITCH, "no", AT_RELOAD,
        "Give rdma_getaddrinfo a path for an IPoIB address even if the program names no source. This breaks rsockets "
        "and libfabric.",
    )  # fmt: skip
    share_tables: Literal["yes", "no", "always"] = _option(
        "share_tables", SWITCH_OR_ALWAYS, "yes", RESTARTS_PORTS,
        "Share a table among the ports of one switch, unless the SA has a QoS policy. With always, do so under a "
        "policy too: you declare that it treats the ports of one switch alike, and all TCP ports from 32768 up alike. "
        "With no, every path comes from the SA to this very port.",
    )  # fmt: skip
    echo_peers: bool = _option(
        "echo_peers", SWITCH, "yes", RESTARTS_PORTS,
        "Confirm cached paths by an echo from the peer's kernel. With no, only the SA confirms them.",
    )  # fmt: skip
    overhear_arp: bool = _option(
        "overhear_arp", SWITCH, "yes", AT_RELOAD,
        "In a launch, briefly add empty neighbour entries, so that the kernel learns peers' IPv4 addresses from their "
        "own ARP requests and need not broadcast one for each. With no, every peer costs a broadcast.",
    )  # fmt: skip
    subscribe_traps: bool = _option(
        "subscribe_traps", SWITCH, "no", RESTARTS_PORTS,
        "Have the SM report ports that come and go. Each such event then costs it one message for each subscriber.",
    )  # fmt: skip
    metrics_port: int | None = _option(
        "metrics_port", _PORT, None, AT_RESTART, "Serve Prometheus metrics over HTTP on this TCP port. Unset: do not."
    )
    metrics_address: str = _option(
        "metrics_address", IP_ADDRESS, "127.0.0.1", AT_RESTART,
        "The address on which metrics are served.",
    )  # fmt: skip

    # No file sets this. A node on trial only diagnoses, and must not disturb its peers or a daemon beside it.
    on_trial: bool = False

    @property
    def sa_timeout_s(self) -> float:
        return self.timeout_s * (self.retries + 1)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options) if each.metadata}
IGNORED_OPTIONS = [
    Option("resolve_depth", _DEPTH, None, NEVER, "Address lookups never queue behind one another."),
    Option("send_depth", _DEPTH, None, NEVER, "Replies to peers never queue behind one another."),
    Option("umad_debug_level", number(0, 2), None, NEVER, "Use log_level."),
    Option("provider", PROVIDER, None, NEVER, "ibacm's C plug-ins are not loaded."),
    Option("provider_lib_path", FILE, None, NEVER, "ibacm's C plug-ins are not loaded."),
]
_BY_NAME = {option.name: option for option in (*OPTIONS.values(), *IGNORED_OPTIONS)}
_FIELD_BY_NAME = {option.name: name for name, option in OPTIONS.items()}


def default_sources() -> dict[str, OptionSource]:
    return {option.name: OptionSource(option.default) for option in OPTIONS.values()}


def read_options(path: Path, problems: Problems) -> tuple[Options, dict[str, OptionSource]]:
    """The options, and where each one's value came from, keyed by its name in the file."""
    values = {}
    sources = default_sources()
    for line, (name, *words) in read_words(path, problems):
        option = _BY_NAME.get(name.lower())
        if option is None:
            problems.add(path, line, _unknown_option(name))
            continue
        text = " ".join(words[:1] if option.kind.is_keyword else words)
        try:
            value = option.kind.read(text)
        except (KeyError, ValueError) as error:
            given = f"cannot be {text!r}" if text else "has no value"
            hint = error if isinstance(error, BadValue) else f"it takes {option.kind.valid}"
            problems.add(path, line, f"{option.name} {given}; {hint}")
            continue
        if option.kind.is_keyword and words[1:]:
            problems.add(path, line, surplus(words[1:]))
        if option.effect is not NEVER:
            values[_FIELD_BY_NAME[option.name]] = value
            sources[option.name] = OptionSource(text, path, line)
    options = Options(**values)
    for name, needed in _without_effect(options):
        problems.add(path, sources[name].line, f"{name} has no effect without {needed}")
    return options, sources


def _without_effect(options: Options) -> Iterator[tuple[str, str]]:
    """Each option that is changed in vain, with the line that it needs. ibacm's generator writes out the defaults."""
    for name, (is_used, needed) in {
        "addr_data_file": (options.addr_preload, "addr_preload acm_hosts"),
        "route_data_file": (options.route_preload, "route_preload opensm_full_v1"),
        "metrics_address": (options.metrics_port, "metrics_port"),
        "server_port": (options.server_mode != "unix", "server_mode loop or open"),
    }.items():
        if not is_used and getattr(options, name) != getattr(Options, name):
            yield name, needed


def _unknown_option(word: str) -> str:
    if "=" in word:
        return f"{word!r}: put a space between name and value, not '='"
    import difflib  # Only a file with a mistake needs it.

    close = difflib.get_close_matches(word.lower(), _BY_NAME, 1, 0.8)
    return f"unknown option {word!r}" + (f"; did you mean {close[0]}?" if close else "")


def changed_options(old: Options, new: Options, effect: Effect) -> list[str]:
    """The names of the options with that effect whose values differ."""
    changed = [option for name, option in OPTIONS.items() if getattr(old, name) != getattr(new, name)]
    return [option.name for option in changed if option.effect is effect]
