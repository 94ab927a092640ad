"""The steps of a lookup, and where each step's answer came from. The values are shown to users."""

from enum import Enum


class Step(Enum):
    ENDPOINT = "endpoint"
    ADDRESS = "address"
    PATH = "path"


class Origin(Enum):
    # Of an address's GID:
    OWN = "own"
    NEIGHBOUR = "neighbour"
    HOSTS_FILE = "hosts"
    MULTICAST = "multicast"
    ATS = "ats"
    # Of a path:
    SA = "sa"
    TABLE = "table"
    PRELOAD = "preload"
    LOOPBACK = "loopback"
    MULTICAST_GROUP = "multicast group"
    # Of a confirmation only:
    ECHO = "echo"
