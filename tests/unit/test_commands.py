"""acmd and acmctl as processes, on the simulated subnet."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import acmd
from acmd.client import AcmError, Client, PathRecord, Status
from acmd.ctl.arguments import moment
from acmd.ctl.destinations import expand
from acmd.ctl.output import Table, lay_out, plain
from tests import demo
from tests.demo import BIN, simulated_daemon

WORDS = ["x", "mlx5_0/1", "200 Gb/s", "fe80::b859:9f03:1d4:1a07", "fec0:1234:5678:9abc:b859:9f03:11d4:1a07"]


def run(*argv):
    return subprocess.run([BIN / argv[0], *argv[1:]], capture_output=True, text=True, timeout=60)


@pytest.fixture
def daemon(short_dir, monkeypatch):
    monkeypatch.setenv("ACMD_RUN_DIR", str(short_dir))
    with simulated_daemon(short_dir) as process:
        yield process
    assert process.returncode == 0
    assert [path.name for path in short_dir.iterdir()] == ["acmd.pid"]


def on_terminal(*argv, columns=80):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": str(columns),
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


def test_demo_shows_a_miss_a_hit_and_fewer_broadcasts(capfd):
    demo.main()
    output = capfd.readouterr().out
    assert 0 < output.index("miss, SA queries: 1") < output.index("hit, SA queries: 0")
    plain, ours = (int(each.replace(",", "")) for each in re.findall(r"(?m)^(?:no daemon|acmd) +([\d,]+)$", output))
    assert plain >= demo.ARP_NODES * (demo.ARP_NODES - 1) / 2 > 4 * ours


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
    [
        "status",
        "config",
        "history",
        "doctor",
        "ping lid:3",
        "resolve lid:3",
        "explain lid:3",
        "cache",
        "slow",
        "verify",
        "check",
        "top -d 0.1",
        "metrics",
        "log-level",
    ],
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
        ("flush n[3-1]", 2, "rising ranges"),
        ("history --since yesterday", 2, "neither an age"),
        ("history --user no-such-user", 2, "neither a user nor a uid"),
        ("history --job 2_1", 2, "sacct -X -n -o JobIDRaw -j 2_1"),
        ("history --job 2+0.1", 2, "JobIDRaw"),
        ("history --job 1,2", 2, "not one raw job ID"),
        ("resolve 198.18.0.7@tcp", 2, "not one Lustre NID on InfiniBand"),
        ("ping 198.18.0.7@o2ib:198.18.0.8@o2ib", 2, "not one Lustre NID on InfiniBand"),
        ("check --ports mlx5_0", 2, "such as mlx5_0/1"),
        ("resolve lid:3 --source sim9/1", 2, "it has sim0/1, ib0"),
        ("resolve lid:3 --source ib7", 2, "no InfiniBand adapter, port, interface or address of this node"),
        ("resolve lid:3 --source 198.18.0.9", 2, "no InfiniBand adapter, port, interface or address of this node"),
        ("resolve lid:3 --source lid:9", 2, "no InfiniBand adapter, port, interface or address of this node"),
        ("cache --device mlx5_0", 2, "it has sim0/1, ib0"),
        ("cache name:nod7", 2, "neither a host name nor a name that acmd has cached"),
        ("flush name:everything", 2, "neither a host name nor a name that acmd has cached"),
        ("flush sim0/1", 2, "give a local port with --source"),
        ("ping all", 2, "give a range"),
        ("ping 7", 2, "write lid:7"),
        ("ping 0x1a", 2, "write lid:0x1a"),
        ("ping 198.18.0.7/16", 2, "leave out a prefix length"),
        ("ping fe80::1%ib0", 2, "write ip:fe80::1 --source ib0"),
        ("resolve 198.18.0.7:65536", 2, "not a TCP port"),
        ("resolve 198.18.0.7:nfs", 2, "not a TCP port; give a number"),
        ("resolve 198.18.0.7:987 --service-id 988", 2, "name different services"),
        ("resolve lid:3 --service-id lustre", 2, "neither a TCP port nor"),
        ("check --rate 210", 2, "not the rate of an InfiniBand link"),
        ("check --pkeys 0x8001,", 2, "not a P_Key"),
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


@pytest.mark.parametrize(("command", "calls_before"), [("check", 0), ("top -d 0.1", 1)])
def test_restart_fails_neither_check_nor_top(daemon, short_dir, command, calls_before):
    """The old daemon hangs up and takes its socket away. A moment later the new one's is there."""
    real = short_dir / "acmd.sock"
    with tempfile.TemporaryDirectory() as front_dir:
        front = Path(front_dir, "acmd.sock")
        with (
            socket.create_server(str(front), family=socket.AF_UNIX) as old,
            subprocess.Popen([BIN / "acmctl", "--run-dir", front_dir, *command.split()]) as process,
        ):
            old.settimeout(60)
            for _ in range(calls_before):
                with old.accept()[0] as caller, socket.socket(socket.AF_UNIX) as onward:
                    onward.connect(str(real))
                    onward.sendall(caller.recv(4096))
                    with onward.makefile("rb") as replies:
                        caller.sendall(replies.readline())
            with old.accept()[0]:
                front.unlink()
            time.sleep(0.2)
            front.symlink_to(real)
    assert process.returncode == 0


def test_interrupt_ends_a_range_that_gets_no_answer(short_dir):
    with socket.create_server(str(short_dir / "acmd.sock"), family=socket.AF_UNIX) as silent:
        argv = ["env", "--default-signal=INT", BIN / "acmctl", "--run-dir", short_dir, "resolve", "lid:[3-90]"]
        with subprocess.Popen(argv, stderr=subprocess.PIPE) as process, silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            try:
                assert (process.wait(20), process.stderr.read()) == (-signal.SIGINT, b"")
            finally:
                process.kill()


def test_text_that_the_locale_lacks_is_escaped(daemon, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = run("acmctl", "explain", "name:\u65e5", "--pkey", "8777")
    assert (done.returncode, done.stderr) == (1, "") and "name:\\u65e5" in done.stdout


def test_colour_on_a_terminal_only(daemon):
    assert "\x1b[32mactive" in on_terminal("status")
    assert "HITS/S" in on_terminal("top", "-n", "1", "-d", "0.1")
    assert "Verifying" in on_terminal("verify")
    assert "binary" in on_terminal("resolve", "lid:3", "--format", "route")
    assert "\x1b" not in run("acmctl", "status").stdout


def test_q_ends_top_and_the_terminal_is_as_before(daemon):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(ours)
    argv = ["setsid", "--ctty", BIN / "acmctl", "top", "-d", "30"]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as top:
        shown = b""
        while b"HITS/S" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"xq")
        assert top.wait(20) == 0
    assert termios.tcgetattr(ours) == before
    os.close(ours)
    os.close(theirs)


def test_nothing_wraps_a_gid_at_80_columns(daemon):
    unknown = "fec0:1234:5678:9abc:b859:9f03:1d4:1a07"
    for argv, gid in [
        (["resolve", "198.18.0.[40-41]", "fe80::2:c903:0:51"], "fe80::2:c903:0:51"),
        (["explain", "198.18.0.40"], "fe80::2:c903:0:51"),
        (["cache"], "fe80::2:c903:0:51"),
        (["resolve", "fe80::b859:9f03:1d4:1a07"], "fe80::b859:9f03:1d4:1a07"),
        (["explain", f"gid:{unknown}", "--source", "sim0/1"], unknown),
        (["resolve", "lid:3", "--service-id", unknown], unknown),
    ]:
        shown = re.sub(r"\x1b\[[\d;?]*\w", "", on_terminal(*argv))
        lines = [line for line in re.split(r"[\r\n]", shown) if "Resolving" not in line]
        assert max(map(len, lines)) <= 80 and gid in shown, shown


@given(st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6), max_size=4), st.integers(48, 120))
def test_table_keeps_every_word_whole_and_within_the_width(rows, width):
    lines = plain(lay_out(Table(["DEST", "PORT", "GID", "PKEY", "MTU", "CAUSE"], rows), width))
    assert max(map(len, lines)) <= width
    assert set(" ".join(lines).replace(",", "").split()) >= {word for row in rows for word in " ".join(row).split()}


def test_every_command_with_a_destination_takes_a_range(daemon):
    def as_json(*argv):
        return json.loads(run("acmctl", *argv, "--json").stdout)

    assert [each["path"]["dlid"] for each in as_json("explain", "198.18.0.[4-6]")] == [5, 6, 7]
    assert as_json("explain", "198.18.0.7", "--source", "sim0/1")["endpoint"]["device"] == "sim0"
    assert as_json("flush", "198.18.0.[5-6]")["paths"] == 2
    many = ["198.18.0.[4-5]", "198.19.[0-7].[0-255]", "lid:5"]  # more than one request holds
    assert [each["path"]["dlid"] for each in as_json("cache", "--kind", "path", *many)] == [5]


def test_config_and_reload(daemon, short_dir):
    path = short_dir / "ibacm_opts.cfg"
    path.write_text("# note\nretries 5\nserver_port 7000\n")
    assert run("acmctl", "reload").returncode == 0  # to await a restart is no fault
    run("acmctl", "log-level", "info")
    shown = run("acmctl", "config").stdout
    assert re.search(rf"\nretries +5 +{path}:2\n", shown) and re.search(r"\ntimeout +2000 +default\n", shown)
    assert re.search(r"\nserver_port +6125 +default; 7000 after a restart\n", shown)
    assert re.search(r"\nlog_level +1 +acmctl log-level\n", shown)

    path.write_text("retries many\nserver_port 7000\n")
    done = run("acmctl", "reload")
    assert done.returncode == 1 and f"{path}:1: retries" in done.stderr
    assert run("acmctl", "check").returncode == 1
    lenient = run("acmctl", "check", "--critical-only")
    assert lenient.returncode == 0 and lenient.stdout.startswith("ACMD WARNING")
    path.unlink()


def test_check_names_a_missing_rail(daemon):
    assert run("acmctl", "check", "--ports", "sim0/1").returncode == 0
    done = run("acmctl", "check", "--critical-only", "--ports", "sim[0-1]/1")
    assert done.returncode == 2 and done.stdout.startswith("ACMD CRITICAL: sim1/1 must be active, but is missing")


def test_moments():
    assert time.time() - moment("1.5h") == pytest.approx(5400, abs=60)
    assert time.localtime(moment("2031-06-01 14:30"))[:5] == (2031, 6, 1, 14, 30)
    for text in ("0:00", "23:59:59"):
        assert 0 <= time.time() - moment(text) <= 25 * 3600
    for bad in ("", ":", "15", "-1h", "25:00", "1w"):
        with pytest.raises(ValueError):
            moment(bad)


def test_closed_pipe_is_no_error_message(daemon):
    run("acmctl", "warm")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([BIN / "acmctl", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_closed_output_leaves_the_exit_status(daemon):
    done = subprocess.run(["sh", "-c", '"$0" check >&-', BIN / "acmctl"], stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_check_loads_only_what_it_uses(daemon):
    code = "import sys, acmd.ctl.main; acmd.ctl.main.main(['check']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "acmd.wire.control.status" in loaded
    assert not loaded & {
        "trio",
        "construct",
        "rich",
        "acmd.wire.control.entries",
        "acmd.wire.control.history",
        "acmd.wire.control.diagnosis",
    }


def test_daemon_starts_without_the_libraries_that_few_nodes_need():
    code = "import sys, acmd.main, acmd.daemon; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "acmd.admin.service" in loaded and not loaded & {"rich", "prometheus_client"}


def test_commands_load_after_an_upgrade_has_replaced_every_file(short_dir, tmp_path):
    shutil.copytree(Path(acmd.__file__).parent, tmp_path / "acmd")
    with simulated_daemon(short_dir, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
        with Client(short_dir / "ibacm-unix.sock") as acm:
            acm.resolve("198.18.0.7")
        for file in tmp_path.rglob("*.py"):
            file.write_text("raise SystemExit('another release')\n")
        for command in ("check", "metrics", "doctor", "explain lid:3"):
            assert run("acmctl", "--run-dir", short_dir, *command.split()).returncode == 0
    assert process.returncode == 0
    assert subprocess.run([BIN / "acmd", "--version"], env=os.environ | {"PYTHONPATH": str(tmp_path)}).returncode == 1


def test_nobody_is_told_to_start_acmd_beside_ibacm(short_dir):
    path = str(short_dir / "ibacm-unix.sock")
    with socket.create_server(path, family=socket.AF_UNIX) as ibacm, socket.socket(socket.AF_UNIX) as client:
        for command in ("top", "status", "check", "doctor"):
            done = run("acmctl", "--run-dir", short_dir, command)
            shown = done.stdout + done.stderr
            assert "would kill its clients" in shown and "systemctl start acmd" not in shown
        with socket.create_server(str(short_dir / "ibacm.sock"), family=socket.AF_UNIX):  # so both are acmd.socket's
            assert "systemctl start acmd" in run("acmctl", "--run-dir", short_dir, "top").stderr
        client.connect(path)
        with ibacm.accept()[0]:  # as the keeper holds one after acmd has stopped
            ibacm.close()
            assert "systemctl start acmd" in run("acmctl", "--run-dir", short_dir, "top").stderr


def test_process_name_stays_text():
    assert plain(lay_out(Table(["NAME"], [["\x1b[2J\nx"]]), 80)) == ["NAME", "\\x1b[2J\\nx"]


def test_ranges():
    assert expand("n[08-10,7]-ib,r[1-2]c[1-2],x") == "n08-ib n09-ib n10-ib n7-ib r1c1 r1c2 r2c1 r2c2 x".split()  # noqa: SIM905
    for bad in ("", "n[1-3", "n]1[", "n[]", "n[a]", "n[[1]]", "n[1-999999999]"):
        with pytest.raises(ValueError):
            expand(bad)
