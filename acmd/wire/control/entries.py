"""What the daemon reports of lookups and caches. Field names are the keys of `acmctl --json`: never rename one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from struct import Struct
from typing import Literal, TypeAlias

from acmd.wire.control.protocol import Command, Destinations
from acmd.wire.ib import gid_text, parse_gid
from acmd.wire.question import Origin, Step
from acmd.wire.text import Trouble


@dataclass(frozen=True)
class PathReport:
    sgid: str
    dgid: str
    slid: int
    dlid: int
    pkey: int
    sl: int
    mtu_bytes: int | None
    rate_gbps: float | None
    lifetime_s: float
    reversible: bool
    hop_limit: int
    traffic_class: int
    flow_label: int
    record: str  # the PathRecord, in hexadecimal


@dataclass(frozen=True)
class ChosenEndpoint:
    device: str
    port: int
    pkey: int
    gid: str
    lid: int
    source: str | None


@dataclass(frozen=True)
class FoundAddress:
    gid: str
    origin: Origin
    age_s: float | None
    took_s: float


@dataclass(frozen=True)
class FoundPath(PathReport):
    origin: Origin
    confirmed_by: Origin
    age_s: float | None  # since then
    took_s: float


@dataclass(frozen=True)
class FailedStep:
    step: Step
    status: str
    reason: str  # the next two in one line
    took_s: float
    cause: str
    remedy: str


@dataclass(frozen=True)
class LookupReport:
    """The outcome of each step that was reached. A failed lookup is a result too."""

    dest: str
    endpoint: ChosenEndpoint | None
    address: FoundAddress | None
    path: FoundPath | None
    error: FailedStep | None
    cached: bool
    resolved_as: str  # the reading of `dest` that was looked up
    shared_pkey: int | None = None  # after a failure: a partition in which there is a path
    on_infiniband: bool = True  # False: this node does not route that address over InfiniBand
    name: str | None = None  # the peer's, which acmctl fills in

    def failed_for(self, trouble: Trouble) -> LookupReport:
        """The same failed lookup, with a better account of its cause."""
        error = self.error and replace(self.error, reason=str(trouble), cause=trouble.cause, remedy=trouble.remedy)
        return replace(self, error=error)


@dataclass(frozen=True)
class AddressEntry:
    kind: Literal["address"]
    device: str | None  # None, as are the next two, for a line of the hosts file
    port: int | None
    pkey: int | None
    dest: str
    gid: str
    origin: Origin
    age_s: float | None


@dataclass(frozen=True)
class PathEntry:
    kind: Literal["path"]
    device: str
    port: int
    pkey: int
    dest: str
    service_id: int
    origin: Origin
    confirmed_by: Origin | None  # None: it needs an echo before its first use, as from a shared table
    age_s: float  # since then
    uses: int
    path: PathReport


CacheEntry: TypeAlias = AddressEntry | PathEntry

PEER_ROW = Struct(">QHQd")


@dataclass(frozen=True)
class AlikeAddresses:
    """Addresses of one port, partition and origin. Each column has a value for each of them, the first included."""

    kind: Literal["alike addresses"]
    first: AddressEntry
    dests: tuple[str, ...]
    gids: tuple[str, ...]  # in hexadecimal, which costs the daemon far less than their usual form
    ages_s: tuple[float | None, ...]

    @classmethod
    def of(cls, entry: AddressEntry) -> AlikeAddresses:
        return cls("alike addresses", entry, (entry.dest,), (parse_gid(entry.gid).hex(),), (entry.age_s,))

    def __len__(self) -> int:
        return len(self.dests)

    def entries(self) -> list[AddressEntry]:
        rows = zip(self.dests, self.gids, self.ages_s, strict=True)
        return [
            replace(self.first, dest=dest, gid=gid_text(bytes.fromhex(gid)), age_s=age_s) for dest, gid, age_s in rows
        ]


@dataclass(frozen=True)
class AlikePaths:
    """Paths of one table that differ from the first only in the peer's GUID and LID, and in their uses and age."""

    kind: Literal["alike paths"]
    first: PathEntry
    rows: str  # those four values for each path, the first included, as PEER_ROWs in hexadecimal

    def __len__(self) -> int:
        return len(self.rows) // 2 // PEER_ROW.size

    def columns(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[float, ...]]:
        guids, lids, uses, ages_s = zip(*PEER_ROW.iter_unpack(bytes.fromhex(self.rows)), strict=True)
        return guids, lids, uses, ages_s


CacheItem: TypeAlias = CacheEntry | AlikeAddresses | AlikePaths


@dataclass(frozen=True)
class Difference(PathEntry):
    sa_path: PathReport | None


@dataclass(frozen=True)
class Listed:
    entries: int
    unknown: tuple[str, ...] = ()  # the destinations that are names which the daemon does not know


@dataclass(frozen=True)
class SlowPeer(PathEntry):
    """A peer whose fastest cached path is slower than most. The path is that from the first of `ports`."""

    usual_gbps: float
    ports: tuple[str, ...]  # the local ports that see it so


@dataclass(frozen=True)
class Compared:
    peers: int
    oldest_s: float | None  # the age of the oldest rate


@dataclass(frozen=True)
class Verified:
    checked: int
    different: int
    unchecked: int = 0  # for a user other than root, only a sample is verified


@dataclass(frozen=True)
class Flushed:
    paths: int
    addresses: int
    unknown: tuple[str, ...] = ()  # as in `Listed`


@dataclass(frozen=True)
class Warmed:
    device: str
    port: int
    pkey: int
    paths: int  # 0 if the SA gave no table


@dataclass(frozen=True)
class PeerName:
    gid: str
    name: str
    is_switch: bool = False  # known only if the name is the SA's node description


@dataclass(frozen=True)
class KnownNames:
    """Some ports' GIDs in hexadecimal, and their names in the same order."""

    gids: tuple[str, ...]
    names: tuple[str, ...]


MOST_DESCRIPTIONS = 64  # that one GetNames may ask of the SA


@dataclass(frozen=True)
class GetNames(Command[tuple[PeerName, ...], KnownNames]):
    """The result leaves out the ports for which no name was found."""

    name = "names"
    gids: tuple[str, ...]
    ask_sa: bool = False
    all_known: bool = False  # Instead of those of `gids`, every name that needs no query comes as items.


@dataclass(frozen=True)
class Resolve(Command[LookupReport, None]):
    name = "resolve"
    dest: str
    source: str | None = None
    pkey: int | None = None
    service_id: int | None = None
    no_cache: bool = False
    suggest: bool = False  # also try ARP, and after a failure look for a partition that the two ports share


@dataclass(frozen=True)
class ListCache(Command[Listed, CacheItem]):
    name = "cache"
    dest: Destinations = None
    kind: Literal["address", "path"] | None = None
    device: str | None = None  # or a port, or an interface
    pkey: int | None = None
    origin: Origin | None = None
    grouped: bool = False  # Addresses come as `AlikeAddresses`, and tables as `AlikePaths`.


class ListSlow(Command[Compared, SlowPeer]):
    name = "slow"


class Verify(Command[Verified, Difference]):
    name = "verify"


@dataclass(frozen=True)
class Flush(Command[Flushed, None]):
    name = "flush"
    root_only = True
    dest: Destinations = None


class Warm(Command[tuple[Warmed, ...], None]):
    name = "warm"
    root_only = True
