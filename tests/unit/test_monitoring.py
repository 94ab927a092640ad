"""The alert rules and the dashboard, as a real Prometheus evaluates them."""

import json
import re
import subprocess
import time
import urllib.parse
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.demo import BIN, simulated_daemon
from tests.unit.tcp import reserved_port

CONF = Path(__file__).resolve().parents[2] / "conf"
RULES = CONF / "acmd-alerts.yml"
NODES = 20
OF_DAEMON = [
    "up",
    "acmd_warnings",
    "acmd_critical_problems",
    "acmd_clients_refused_total",
    "acmd_lookups_shed_total",
    "acmd_internal_errors_total",
]
OF_PORT = [
    "acmd_sa_heard_seconds",
    "acmd_port_up",
    "acmd_sa_up",
    "acmd_sa_requests_total",
    "acmd_sa_resends_total",
    "acmd_sa_busy_total",
]
# A value a minute, in promtool's notation. Each fault begins after ten minutes.
HEALTHY = {"up": "1x60", "acmd_port_up": "1x60", "acmd_sa_up": "1x60", "acmd_sa_requests_total": "0+60x60"}
FALLS = "1x9 0x50"
RISES = "0x9 1x50"
AGES = "0x9 0+60x50"
GROWS = "0x9 0+40x50"
PORT_LOST = {"acmd_port_up": FALLS, "acmd_sa_up": "1x9 stale", "acmd_critical_problems": RISES}
SM_LOST = {
    "acmd_sa_up": FALLS,
    "acmd_sa_heard_seconds": AGES,
    "acmd_warnings": RISES,
    "acmd_sa_resends_total": GROWS,
    "acmd_lookups_shed_total": GROWS,
}


def series(symptoms, struck):
    """Of nodes with two ports."""
    for node in range(NODES):
        values = HEALTHY | symptoms if node < struck else HEALTHY
        for name in OF_DAEMON + OF_PORT:
            for port in (',device="mlx5_0",port="1"', ',device="mlx5_1",port="1"') if name in OF_PORT else ("",):
                yield {"series": f'{name}{{job="acmd",instance="n{node}"{port}}}', "values": values.get(name, "0x60")}


@pytest.mark.parametrize(
    ("symptoms", "struck", "alerts"),
    [
        pytest.param({}, 0, {}, id="healthy"),
        pytest.param({"acmd_port_up": "0x60"}, NODES, {}, id="never cabled"),
        pytest.param(SM_LOST, NODES, {"AcmdSaSilent": 1}, id="SM lost"),
        pytest.param({"acmd_sa_heard_seconds": AGES}, NODES, {"AcmdSaUnheard": 1}, id="no node has asked the SA"),
        pytest.param({"acmd_sa_heard_seconds": AGES}, NODES - 1, {}, id="one node has"),
        pytest.param({"acmd_sa_resends_total": GROWS}, NODES, {"AcmdSaOverloaded": 1}, id="SA overloaded"),
        pytest.param(PORT_LOST, 16, {"AcmdManyPortsDown": 1}, id="switch lost"),
        pytest.param(PORT_LOST, 1, {"AcmdPortDown": 2}, id="one node's ports lost"),
        pytest.param({"acmd_warnings": RISES}, NODES, {"AcmdDegraded": 1}, id="bad line everywhere"),
        pytest.param({"acmd_lookups_shed_total": GROWS}, NODES, {"AcmdTurnsWorkAway": 1}, id="limits reached"),
        pytest.param({"acmd_internal_errors_total": RISES}, NODES, {"AcmdInternalError": 1}, id="internal error"),
        pytest.param({"up": FALLS}, 16, {"AcmdUnreachable": 1}, id="nodes off, and no node_exporter"),
    ],
)
def test_fault_of_the_fabric_raises_one_alert(tmp_path, symptoms, struck, alerts):
    ever_fired = {
        "expr": 'count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))',
        "eval_time": "55m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": count} for name, count in alerts.items()],
    }
    evaluate(tmp_path, list(series(symptoms, struck)), [ever_fired])


def evaluate(directory, input_series, checks, interval="1m"):
    case = {"interval": interval, "input_series": input_series, "promql_expr_test": checks}
    text = json.dumps({"rule_files": [str(RULES)], "evaluation_interval": interval, "tests": [case]})
    (directory / "case.yml").write_text(text)
    subprocess.run(["promtool", "test", "rules", directory / "case.yml"], check=True)


def one_node(number, port="1x99", scraped="1x99"):
    """The series of a node with one port."""
    labels = f'job="acmd",instance="n{number}:9125"'
    return [
        {"series": f"up{{{labels}}}", "values": scraped},
        {"series": f'acmd_port_up{{{labels},device="mlx5_0",port="1"}}', "values": port},
    ]


def port_lost(numbers, minute, back=99):
    values = f"1x{minute - 1} 0x{back - minute - 1} 1x99"
    return [each for number in numbers for each in one_node(number, values)]


def firing(when, *alerts):
    """A check that exactly these alerts fire. Each is a name, followed by a node's number if it is about one node."""
    samples = []
    for alert, count in Counter(alerts).items():
        name, _, number = alert.partition(" ")
        instance = f',instance="n{number}:9125"' if number else ""
        samples.append({"labels": f'{{alertname="{name}"{instance}}}', "value": count})
    expression = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    return {"expr": expression, "eval_time": when, "exp_samples": samples}


def test_four_unrelated_dead_ports_do_not_silence_a_fifth(tmp_path):
    ports = [each for number in range(1, 6) for each in port_lost([number], 10 * number)]
    evaluate(tmp_path, ports, [firing("55m", *(f"AcmdPortDown {number}" for number in range(1, 6)))])


def test_a_dead_switch_silences_no_later_fault_and_leaves_its_last_dead_port_named(tmp_path):
    # The scrapes of one switch's nodes fall in two different minutes.
    switch = port_lost([1], 10) + port_lost([2], 10, back=50) + port_lost(range(3, 9), 11, back=50)
    ports = switch + port_lost([9], 20) + port_lost(range(10, 14), 30, back=50)
    checks = [
        firing("12m"),
        firing("15m", "AcmdManyPortsDown"),
        firing("25m", "AcmdManyPortsDown", "AcmdPortDown 9"),
        firing("35m", "AcmdManyPortsDown", "AcmdManyPortsDown", "AcmdPortDown 9"),
        firing("55m", "AcmdPortDown 1", "AcmdPortDown 9"),
    ]
    evaluate(tmp_path, ports, checks)


def test_a_port_that_stays_down_alerts_for_days_and_again_after_its_node_was_off(tmp_path):
    day = 24 * 12
    port = f"1x9 0x{2 * day} stale _x{2 * day} 0x{day} 1x{day}"
    scraped = f"1x9 1x{2 * day} 0x{2 * day} 1x{3 * day}"
    checks = [
        firing("2d", "AcmdPortDown 1"),
        firing("3d", "AcmdUnreachable"),
        firing("5d", "AcmdPortDown 1"),
        firing("6d"),
    ]
    evaluate(tmp_path, one_node(1, port, scraped), checks, interval="5m")


def test_only_a_node_that_is_on_raises_a_critical_alert_for_its_daemon(tmp_path):
    nodes = [each for number in range(1, 9) for each in one_node(number, "1x9 stale", FALLS)]
    for number in range(1, 9):
        is_on = "1x60" if number <= 2 else FALLS
        nodes.append({"series": f'up{{job="node",instance="n{number}:9100"}}', "values": is_on})
    evaluate(tmp_path, nodes, [firing("30m", "AcmdDown 1", "AcmdDown 2")])


@pytest.fixture
def ports():
    with reserved_port() as first, reserved_port() as second:
        yield first, second


@pytest.fixture
def query(short_dir, ports):
    """Asks a Prometheus that scrapes a simulated daemon."""
    metrics_port, web_port = ports
    address = f"127.0.0.1:{web_port}"
    (short_dir / "ibacm_opts.cfg").write_text(f"metrics_port {metrics_port}\n")
    job = {"job_name": "acmd", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{metrics_port}"]}]}
    (short_dir / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        with direct.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}") as reply:
            return [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]

    with simulated_daemon(short_dir):
        argv = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        with subprocess.Popen([*argv, f"--web.listen-address={address}"], cwd=short_dir) as server:
            try:
                yield query
            finally:
                server.terminate()


def wait_for(query, expression):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError):  # it is still starting
            if query(expression):
                return
        time.sleep(0.2)
    pytest.fail(f"Prometheus never had {expression}")


def test_every_query_of_the_dashboard_has_data(query, short_dir):
    wait_for(query, 'up{job="acmd"} == 1')
    for _ in range(2):
        subprocess.run([BIN / "acmctl", "--run-dir", short_dir, "resolve", "lid:3", "lid:999"], capture_output=True)
    wait_for(query, "increase(acmd_hits_total[1m]) > 0")

    dashboard = json.loads((CONF / "acmd-dashboard.json").read_text())
    shown = {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$__rate_interval", "1m").replace("$instance", ".+")
            values = shown[panel["title"], target["legendFormat"]] = query(expression)
            assert values and all(value >= 0 for value in values), expression
            # A default, as in "or vector(0)", would hide a wrong name.
            assert all(query(name) for name in re.findall(r"acmd_\w+", expression)), expression
    assert shown["Daemons up", "up"] == shown["Ports active", "active"] == [1]
    assert shown["Nodes without an SA", "nodes"] == [0]
    assert 0 < shown["Hit ratio", "hits"][0] < 1
    assert 0 < shown["Clients' waits", "median"][0] <= shown["Clients' waits", "99th percentile"][0]
