"""One node: stock ibacm and acmd side by side, on one subnet, with the same files and the same load."""

import time

from tests.bench.contender import Launch, stock_and_ours
from tests.bench.report import SideBySide, Table, medians

ROUNDS = 7
WARM_PEERS = 256
BETWEEN_LAUNCHES_S = 2


def launch() -> Table:
    """A cold all-to-all job: each rank resolves every peer."""
    table = SideBySide()
    with stock_and_ours() as pair:
        for ranks, label in ((1, "1 rank"), (16, "16 ranks")):
            both = medians(ROUNDS, lambda ranks=ranks: [n for each in pair for n in each.cold_launch(ranks)])
            stock, ours = Launch(*both[: len(both) // 2]), Launch(*both[len(both) // 2 :])
            table.add_cost(f"Cold launch, {label} (s)", stock.seconds, ours.seconds)
            table.add_cost(f"SA requests from start to end of launch, {label}", stock.sa_requests, ours.sa_requests)
    table.add_cost("Memory after the launch (MiB)", stock.memory_mib, ours.memory_mib)
    table.add_cost("Start to first answer (s)", stock.start_seconds, ours.start_seconds)
    return table


def relaunch() -> Table:
    """Sixteen ranks resolve every peer again: all hits, but not a few requests on repeat."""
    table = SideBySide()
    with stock_and_ours() as pair, pair[0], pair[1]:

        def launch_each() -> list[float]:
            seconds = [each.resolve_every_peer(16) for each in pair]
            time.sleep(BETWEEN_LAUNCHES_S)
            return seconds

        launch_each()
        table.add_cost("Warm launch, 16 ranks (s)", *medians(ROUNDS, launch_each))
    return table


def few() -> Table:
    """A node that talks to four peers must not make the SA compute the whole subnet's paths."""
    table = SideBySide()
    with stock_and_ours() as pair:
        for each in pair:
            with each:
                each.load(16, 100, dests=4)
                time.sleep(2)
        table.add_cost("Path queries of a node with four peers", *(each.sa_requests("path") for each in pair))
        table.add_cost("Tables that it fetched", *(each.sa_requests("table") for each in pair))
    return table


def warm() -> Table:
    """Cache hits, in rounds that alternate between the daemons."""
    table = SideBySide()
    with stock_and_ours() as pair, pair[0], pair[1]:

        def measure(key: str, clients: int, requests: int, source: bool = True) -> list[float]:
            return medians(
                ROUNDS,
                lambda: [each.load(clients, requests, dests=WARM_PEERS, source=source)[key] for each in pair],
            )

        for each in pair:
            each.load(1, WARM_PEERS, dests=WARM_PEERS)
        table.add_cost("Hit latency, 1 client (µs)", *measure("p50_us", 1, 10000))
        table.add_cost("Hit latency, 1 client, no source given (µs)", *measure("p50_us", 1, 10000, source=False))
        table.add_rate("Hits per second, 64 clients", *measure("per_s", 64, 400))
        table.add_rate("Hits per second, 64 clients, no source given", *measure("per_s", 64, 400, source=False))
        table.add_rate("Hits per second, 512 clients", *measure("per_s", 512, 50))
    return table


def clients() -> Table:
    """How many of 4,096 simultaneous clients get their answer."""
    table = SideBySide()
    served = []
    with stock_and_ours() as pair:
        for each in pair:
            with each:
                served.append(each.try_load(4096, 1, dests=1)["good"])
    table.add_rate("Served, of 4,096 clients at once", *served)
    return table
