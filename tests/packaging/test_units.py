"""What systemd makes of the units without running them. tests/kernel runs them."""

import re

from tests.packaging.packages import UNITS, output_of, require


def test_the_sandbox_scores_2_5_or_less():
    require("systemd-analyze")
    for unit in ("acmd.service", "acmd-keeper.service"):
        output_of("systemd-analyze", "security", "--offline=true", "--threshold=25", UNITS / unit)


def test_the_installed_units_verify(machine, deb):
    machine.run(f"dpkg-deb --fsys-tarfile {machine.upload(deb)} | tar -x --keep-directory-symlink -C /")
    units = "acmd.service acmd.socket acmd-keeper.service acmd-keeper.socket"
    assert machine.run(f"systemd-analyze verify --man=no --recursive-errors=no {units}") == ""


def test_the_slowest_run_of_failures_still_reaches_the_start_limit():
    """Otherwise systemd would try for ever, and clients would wait as long."""
    setting = dict(re.findall(r"^(\w+)=(\d+)(?:min)?$", (UNITS / "acmd.service").read_text(), re.MULTILINE))
    start_s, stop_s = int(setting["TimeoutStartSec"]), int(setting["TimeoutStopSec"])
    # A stop may time out after SIGTERM, after SIGKILL, and in ExecStopPost.
    assert int(setting["StartLimitBurst"]) * (start_s + 3 * stop_s) < int(setting["StartLimitIntervalSec"]) * 60
