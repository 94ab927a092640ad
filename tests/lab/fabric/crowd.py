"""The SA's one queue when a whole cluster launches: a model in which every node sends what one host sends."""

from tests.lab.fabric.faults import GET_TABLE

# OpenSM's CPU time, as `python -m tests.bench costs` measures it.
QUERY_S = 38e-6
TABLE_PATH_S = 1.2e-6
LONGEST_QUEUE_S = 10  # OpenSM's max_msg_fifo_timeout: it drops what arrives behind a longer queue
DGID_OR_DLID = 0x14  # in the last byte of the component mask


def launch_limit_s(nodes: int) -> float:
    """What one table for each node costs the SA. No cold all-to-all launch can be quicker."""
    return nodes * nodes * TABLE_PATH_S


def cost_s(request: bytes, ports: int) -> float:
    is_whole_table = request[3] == GET_TABLE and not request[55] & DGID_OR_DLID
    return QUERY_S + (TABLE_PATH_S * ports if is_whole_table else 0)


class SaQueue:
    def __init__(self) -> None:
        self._free_at = 0.0

    def length_s(self, now: float) -> float:
        return max(0, self._free_at - now)

    def join(self, now: float, work_s: float) -> float | None:
        """How long until this work is done; None if it is dropped."""
        if self.length_s(now) > LONGEST_QUEUE_S:
            return None
        self._free_at = max(now, self._free_at) + work_s
        return self._free_at - now
