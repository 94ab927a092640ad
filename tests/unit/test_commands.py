"""acmd and acmctl as processes, on the simulated subnet."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from acmd.client import AcmError, Client, PathRecord, Status
from acmd.ctl.output import Table, plain_lines
from acmd.ctl.ranges import expand
from tests import demo
from tests.demo import BIN, simulated_daemon


def run(*argv):
    return subprocess.run([BIN / argv[0], *argv[1:]], capture_output=True, text=True, timeout=60)


@pytest.fixture
def daemon(short_dir, monkeypatch):
    monkeypatch.setenv("ACMD_RUN_DIR", str(short_dir))
    with simulated_daemon(short_dir) as process:
        yield process
    assert process.returncode == 0
    assert [path.name for path in short_dir.iterdir()] == ["acmd.pid"]


def on_terminal(*argv):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": "100",
    }
    with (
        subprocess.Popen([BIN / "acmctl", *argv], stdout=theirs, stderr=theirs, env=env),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal ends
            while data := screen.read(4096):
                shown += data
    return shown.decode()


def test_demo_shows_a_miss_and_then_a_hit(capfd):
    demo.main()
    output = capfd.readouterr().out
    assert 0 < output.index("miss, SA queries: 1") < output.index("hit, SA queries: 0")


@pytest.mark.parametrize(
    "argv", [["--simulate", "8"], ["--run-dir", "x"], ["--simulate", "8", "--run-dir", "/run/"], ["--simulate", "0"]]
)
def test_simulation_is_never_implicit_nor_where_programs_look(argv):
    assert run("acmd", *argv).returncode == 2


def test_simulation_keeps_off_the_real_port(daemon, short_dir):
    assert (short_dir / "ibacm-tcp.port").read_text() != "6125\n"
    assert not (short_dir / "ibacm.port").exists()


def test_check_config(tmp_path):
    (tmp_path / "options").write_text("timeout 400\n")
    (tmp_path / "addresses").write_text("node7 mlx5_0 1 default\n")
    argv = ["acmd", "--check-config", "-O", tmp_path / "options", "-A", tmp_path / "addresses"]
    assert run(*argv).returncode == 0
    (tmp_path / "options").write_text("timeout 400\n\nmin_mtu 1500\n")
    done = run(*argv)
    assert done.returncode == 1
    assert done.stderr == f"{tmp_path}/options:3: min_mtu cannot be '1500'; it takes 256, 512, 1024, 2048, 4096\n"


def test_python_client(daemon, short_dir):
    with Client(short_dir / "ibacm-unix.sock") as acm:
        with pytest.raises(AcmError) as refusal:
            acm.resolve("198.18.0.7", wait=False)
        assert refusal.value.status is Status.ENODATA
        route = acm.resolve("198.18.0.7")
        assert (route.path.dlid, route.source, len(route.path_data)) == (8, "198.18.0.1", 72)
        assert acm.resolve("NODE00007", "node00001").path == acm.resolve_lid(8).path == route.path
        assert acm.query_sa(PathRecord(dlid=8, slid=2)) == acm.resolve_gid("fe80::2:c903:0:f").path
        assert [each.addresses for each in acm.endpoints()] == [("node00001", "node00001-1", "198.18.0.1")]


def test_python_client_does_not_reuse_a_connection_that_timed_out(daemon, short_dir):
    with Client(short_dir / "ibacm-unix.sock", timeout_s=0.1) as acm:
        with pytest.raises(TimeoutError):
            acm.resolve("198.18.9.9")
        with pytest.raises(OSError, match="Bad file descriptor"):
            acm.resolve("198.18.0.7")


@pytest.mark.parametrize(
    "command",
    ["status", "resolve lid:3", "explain lid:3", "cache", "verify", "check", "top -d 0.1", "metrics", "log-level"],
)
def test_reading_commands_take_json(daemon, command):
    run("acmctl", "resolve", "lid:3")
    done = run("acmctl", *command.split(), "--json")
    assert (done.returncode, done.stderr) == (0, "") and json.loads(done.stdout)


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("resolve 10.1.2", 2, "not a valid IP address"),
        ("resolve lid:x", 2, "not a LID"),
        ("resolve n[3-1]", 2, "rising ranges"),
        ("resolve lid:3 --pkey xyz", 2, "not a P_Key"),
        ("frobnicate", 2, "see acmctl --help"),
        ("resolve lid:999", 1, "the SA has no path to lid:999"),
        ("resolve lid:3 lid:999 --format route", 1, "the SA has no path to lid:999"),
        ("status --run-dir /nonexistent", 1, "systemctl start acmd"),
    ],
)
def test_failure_is_one_line(daemon, command, code, message):
    done = run("acmctl", *command.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1) and message in done.stderr


def test_check_reports_a_hung_daemon(daemon):
    daemon.send_signal(signal.SIGSTOP)
    try:
        done = run("acmctl", "check")
    finally:
        daemon.send_signal(signal.SIGCONT)
    assert done.returncode == 2 and done.stdout.startswith("ACMD CRITICAL: acmd does not answer")


def test_colour_on_a_terminal_only(daemon):
    assert "\x1b[32mactive" in on_terminal("status")
    assert "HITS/S" in on_terminal("top", "-n", "1", "-d", "0.1")
    assert "Verifying" in on_terminal("verify")
    assert "binary" in on_terminal("resolve", "lid:3", "--format", "route")
    assert "\x1b" not in run("acmctl", "status").stdout


def test_closed_pipe_is_no_error_message(daemon):
    run("acmctl", "warm")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([BIN / "acmctl", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_acmctl_starts_without_the_heavy_imports():
    code = "import sys, acmd.ctl.main; print({'trio', 'construct', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_process_name_stays_text():
    assert plain_lines(Table(["NAME"], [["\x1b[2J\nx"]])) == ["NAME", "\\x1b[2J\\nx"]


def test_ranges():
    assert expand("n[08-10,7]-ib,r[1-2]c[1-2],x") == "n08-ib n09-ib n10-ib n7-ib r1c1 r1c2 r2c1 r2c2 x".split()  # noqa: SIM905
    for bad in ("", "n[1-3", "n]1[", "n[]", "n[a]", "n[[1]]", "n[1-999999999]"):
        with pytest.raises(ValueError):
            expand(bad)
