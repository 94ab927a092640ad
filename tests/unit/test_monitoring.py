"""The alert rules and the dashboard, as a real Prometheus evaluates them."""

import json
import subprocess
from pathlib import Path

import pytest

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
OF_PORT = ["acmd_port_up", "acmd_sa_up", "acmd_sa_requests_total", "acmd_sa_resends_total", "acmd_sa_busy_total"]
# A value a minute, in promtool's notation. Each fault begins after ten minutes.
HEALTHY = {"up": "1x60", "acmd_port_up": "1x60", "acmd_sa_up": "1x60", "acmd_sa_requests_total": "0+60x60"}
FALLS = "1x9 0x50"
RISES = "0x9 1x50"
GROWS = "0x9 0+40x50"
PORT_LOST = {"acmd_port_up": FALLS, "acmd_sa_up": "1x9 stale", "acmd_critical_problems": RISES}
SM_LOST = {
    "acmd_sa_up": FALLS,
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
        pytest.param({"acmd_sa_resends_total": GROWS}, NODES, {"AcmdSaOverloaded": 1}, id="SA overloaded"),
        pytest.param(PORT_LOST, 16, {"AcmdManyPortsDown": 1}, id="switch lost"),
        pytest.param(PORT_LOST, 1, {"AcmdPortDown": 2}, id="one node's ports lost"),
        pytest.param({"acmd_warnings": RISES}, NODES, {"AcmdDegraded": 1}, id="bad line everywhere"),
        pytest.param({"acmd_lookups_shed_total": GROWS}, NODES, {"AcmdTurnsWorkAway": 1}, id="limits reached"),
        pytest.param({"acmd_internal_errors_total": RISES}, NODES, {"AcmdInternalError": 1}, id="internal error"),
        pytest.param({"up": FALLS}, 2, {"AcmdDown": 2}, id="two daemons lost"),
    ],
)
def test_fault_of_the_fabric_raises_one_alert(tmp_path, symptoms, struck, alerts):
    ever_fired = {
        "expr": 'count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))',
        "eval_time": "55m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": count} for name, count in alerts.items()],
    }
    case = {"interval": "1m", "input_series": list(series(symptoms, struck)), "promql_expr_test": [ever_fired]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "case.yml"], check=True)
