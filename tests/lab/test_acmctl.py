"""What acmctl says about a healthy fabric and about broken ones, and the Python client against both daemons."""

import json
import re
import subprocess
import sys

import pytest

from acmd.client import AcmError, Client
from acmd.wire.ib import gid_text
from tests.lab.client import PathRecord, dst, lookup
from tests.lab.daemons import BIN, has_joined, start_acmd, start_ibacm
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip, node_name, partition
from tests.lab.fabric.topologies import fat_tree
from tests.lab.programs import true_path
from tests.lab.waiting import becomes, within

BLUE = 0x8123
OPTIONS = "timeout 400\nretries 1\n"


def acmctl(host, *arguments, code=0):
    """What it printed, on either stream."""
    done = host.run(BIN / "acmctl", *arguments)
    assert done.returncode == code and "Traceback" not in done.stderr, done
    return done.stdout + done.stderr


def as_json(host, *arguments, code=0):
    return json.loads(acmctl(host, *arguments, "--json", code=code))


def cached_lids(host, *filters):
    return sorted(entry["path"]["dlid"] for entry in as_json(host, "cache", "--kind", "path", *filters))


def start(make):
    fabric = make(partitions="Default=0x7fff, ipoib : ALL=full;\n" + partition(BLUE, [1, 2]))
    return start_acmd(fabric.host(1), OPTIONS, hosts=hosts_file(range(2, 7)), ready=has_joined)


@pytest.fixture
def daemon(share_fabric):
    return start(share_fabric)


@pytest.fixture
def host(daemon):
    return daemon.host


@pytest.fixture
def own_host(make_fabric):
    """On a subnet that the test may break."""
    return start(make_fabric).host


def test_status_and_check_when_healthy(host):
    status = acmctl(host, "status")
    assert re.search(rf"lab0/1 +active +{host.lid} +10 Gb/s +\d+ +up +[\d.]+ ms +(verbs|umad) +off", status)
    assert re.search(rf"0xffff +joined +{host.name} .*{host.ip}", status) and "0x8123" in status
    assert "Nothing is degraded" in status
    assert acmctl(host, "check").startswith("ACMD OK: 1 port(s) active")


def test_resolve_gives_the_sas_path_in_every_form(host):
    truth = true_path(host, 2)
    reports = as_json(host, "resolve", node_ip(2), node_name(2), node_gid(2), f"lid:{truth.dlid}")
    assert [PathRecord.parse(bytes.fromhex(report["path"]["record"])) for report in reports] == [truth] * 4
    table = acmctl(host, "resolve", "node[00002-00004]", "--source", host.ip)
    assert re.search(rf"node00002 +lab0/1 +{node_gid(2)} +{truth.dlid} +0xffff +0 +2048 +10 Gb/s +hit", table)
    assert len(table.splitlines()) == 4
    assert as_json(host, "resolve", node_gid(2), "--pkey", "8123")[0]["path"]["pkey"] == BLUE
    route = subprocess.check_output(host.command(BIN / "acmctl", "resolve", node_ip(2), "--format", "route"))
    assert route[:8] == (0x2B).to_bytes(4, sys.byteorder) + bytes(4) and PathRecord.parse(route[8:]) == truth

    before = host.fabric.sent(1, "path")
    assert not as_json(host, "resolve", node_ip(2), "--no-cache")[0]["cached"]
    assert host.fabric.sent(1, "path") == before + 1


def test_host_name_is_taken_through_the_system_resolver(host):
    (host.root / "hosts").write_text(f"{node_ip(3)} peer-ib\n127.0.0.9 {node_name(4)}\n")
    script = f"mount -n --bind {host.root}/hosts /etc/hosts && exec {BIN}/acmctl resolve --json peer-ib {node_name(4)}"
    reports = json.loads(host.run("unshare", "--mount", "sh", "-c", script).stdout)
    assert [report["path"]["dgid"] for report in reports] == [str(node_gid(3)), str(node_gid(4))]


def test_explain_shows_each_step(host):
    start_ibacm(host.fabric.host(7))
    text = acmctl(host, "explain", node_ip(7), code=1)
    assert "answers no ARP" in text  # The lab has no IPoIB.
    assert re.search(rf"endpoint +- +lab0/1, partition 0xffff, LID {host.lid} \(source {host.ip}", text)
    assert re.search(rf"address .* GID {node_gid(7)}\n +from ACM multicast, just now", text)
    assert re.search(rf"path .* LID {host.lid} -> {true_path(host, 7).dlid}, .*\n +from an SA query, just now", text)


@pytest.mark.parametrize(
    ("arguments", "step", "advice"),
    [
        ([node_ip(8)], "address", "check that it is up"),
        ([node_gid(999)], "path", "check that the peer's port is up"),
        ([node_gid(3), "--pkey", "8123"], "path", "in that partition"),
        ([node_gid(3), "--pkey", "8456"], "endpoint", "partitions.conf"),
        (["127.0.0.1"], "endpoint", "acmctl status"),
    ],
    ids=["unknown peer", "unknown GID", "peer outside the partition", "we are outside it", "not InfiniBand"],
)
def test_explain_names_the_step_that_failed(host, arguments, step, advice):
    assert re.search(f"The {step} step failed: .*\nNext: .*{advice}", acmctl(host, "explain", *arguments, code=1))
    assert advice in acmctl(host, "resolve", *arguments, code=1)


def test_cache_warm_flush_and_verify(own_host):
    host = own_host
    fabric = host.fabric
    lids = fabric.lids()
    acmctl(host, "resolve", node_ip(2), node_ip(3))
    assert re.search(
        rf"{node_gid(2)} \({node_name(2)}\) +lab0/1 +0xffff +{lids[2]} .* sa +1 +sa, [\d.]+ m?s\n",
        acmctl(host, "cache"),
    )
    assert cached_lids(host, node_ip(3)) == [lids[3]]
    assert "Flushed 1 path(s)" in acmctl(host, "flush", node_ip(3))
    assert cached_lids(host) == [lids[2]]

    assert "paths loaded" in acmctl(host, "warm")
    assert set(cached_lids(host, "--origin", "table")) >= set(lids.values())
    assert "agree with the SA" in acmctl(host, "verify")
    fabric.unlink(4)
    assert re.search(rf"{node_gid(4)} .* no path\n\n1 of \d+", acmctl(host, "verify", code=1))
    acmctl(host, "flush")
    assert cached_lids(host) == []


def test_top_and_metrics_count_requests(host):
    with Client(host.run_dir / "ibacm-unix.sock") as acm:
        hits = acm.counters().route_cache_hits + 100
        for _ in range(101):
            acm.resolve(node_ip(2))
        assert re.search(r"\n\d+ +\S+ +0 +102\n", acmctl(host, "top", "-d", "0.1"))
        top = host.start(BIN / "acmctl", "top", "--json", stdout=subprocess.PIPE)
        assert f'acmd_hits_total{{device="lab0",port="1"}} {hits}.0' in acmctl(host, "metrics")
        while top.poll() is None:
            acm.resolve(node_ip(2))
    view = json.loads(top.communicate()[0])
    assert view["ports"][0]["hits_per_s"] == view["total_per_s"] > 0


def test_top_ranks_a_loop_of_short_commands_above_a_busy_client(host):
    with Client(host.run_dir / "ibacm-unix.sock") as acm:
        for _ in range(1000):
            acm.resolve(node_ip(2))
        loop = f"for n in $(seq 20); do ib_acme -f i -s {host.ip} -d {node_ip(2)} -v; done"
        assert host.run("sh", "-c", loop).stdout.count("SA verification: success") == 20
        assert re.search(r"SA REQUESTS\nib_acme +root +- +0 +20\n", acmctl(host, "top", "-d", "0.1"))


def test_ping_and_the_shared_partition(host):
    lids = host.fabric.lids()
    shown = acmctl(host, "ping", "node[00002-00003]")
    answered = re.findall(r"(node\d+) +lab0/1 +(0x\w+) +(\d+) +[\d.]+ ms", shown)
    paths = [(2, "0xffff"), (2, "0x8123"), (3, "0xffff")]
    assert sorted(answered) == sorted((node_name(node), pkey, str(lids[node])) for node, pkey in paths)
    assert "the SA has no path" in acmctl(host, "ping", node_name(2), node_gid(999), code=1)
    assert "do share partition 0xffff" in acmctl(host, "explain", node_gid(3), "--pkey", "8123", code=1)
    host.fabric.set_faults(echo_loss=1)
    assert "no reply, though the SA has a path" in acmctl(host, "ping", node_name(2), code=1)
    assert 'acmd_echo_replies_total{device="lab0",port="1"} 5.0' in acmctl(host, "metrics")


def test_doctor_passes_a_sound_node_at_the_cost_that_it_states(host):
    before = host.fabric.sent(1)
    report = as_json(host, "doctor", "--table", node_name(2))
    outcomes = {each["check"]: each["outcome"] for each in report["findings"]}
    for check in ("SA over verbs", "SA over umad", "echo", "multicast", "sharing", "table", "QoS", "neighbours"):
        assert outcomes[check] == "ok", report["findings"]
    assert report["sa_requests"] == host.fabric.sent(1) - before
    assert cached_lids(host, "--origin", "table") == []


def test_names_and_slow_links_come_from_the_real_sa(make_fabric):
    """Nodes 3 and 6 have slower links than the rest."""
    fabric = make_fabric(cabling=fat_tree(8, slow_every=3))
    host = start_acmd(fabric.host(1), OPTIONS, ready=has_joined).host
    assert f"{node_gid(4)} ({node_name(4)})" in acmctl(host, "resolve", node_gid(4))
    acmctl(host, "warm")
    assert sorted(peer["name"] for peer in as_json(host, "slow")["slow"]) == [node_name(3), node_name(6)]
    assert re.search("speed +ok", acmctl(host, "doctor"))

    slow_host = start_acmd(fabric.host(3), OPTIONS).host
    acmctl(slow_host, "resolve", node_gid(2), node_gid(4))
    assert re.search("speed +warning .* 2 of 2 other ports.*\n.*cable", acmctl(slow_host, "doctor"))
    fabric.unlink(4)
    assert re.search("peer +broken", acmctl(host, "doctor", node_gid(4), code=1))


def test_doctor_finds_ibacm_in_acmds_place(shared_fabric):
    host = start_ibacm(shared_fabric.host(1)).host
    assert re.search(r"acmd is not running.*\nbroken: node ibacm: it is running", acmctl(host, "doctor", "-q", code=1))
    assert "would kill its clients" in acmctl(host, "top", code=1)


def memberships(host):
    """The groups that the real SM lists the host's port in."""
    records = host.run("saquery", "MCMR", "--smkey", "1", check=True).stdout
    return re.findall(rf"MGID\.+(\S+)\n\s*PortGid\.+{node_gid(1)}\n", records)


def test_doctor_beside_ibacm_tries_everything_and_leaves_nothing(make_fabric):
    fabric = make_fabric(opensm_options="qos TRUE")
    host = start_ibacm(fabric.host(1), hosts=hosts_file([2])).host
    becomes(lambda: bool(memberships(host)), True)
    before = memberships(host), sorted(host.run_dir.iterdir())
    joins = fabric.sent(1, "join")
    done = host.run(BIN / "acmd", "--doctor", node_gid(2), "--json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    passed = {each["check"]: each["text"] for each in report["findings"] if each["outcome"] == "ok"}
    assert passed.keys() >= {"SA over verbs", "SA over umad", "switch", "QoS", "echo", "sharing", "table"}, report
    assert "with no policy" in passed["QoS"]
    assert fabric.sent(1, "join") > joins and (memberships(host), sorted(host.run_dir.iterdir())) == before
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)


def test_reload_and_log_level(daemon, host):
    assert "is 2" in acmctl(host, "log-level", "debug")
    acmctl(host, "resolve", node_gid(999), code=1)
    assert f"no path to {node_gid(999)}" in daemon.log()
    (host.etc / "ibacm_opts.cfg").write_text(OPTIONS + "retrys 3\n")
    assert "ibacm_opts.cfg:3: unknown option 'retrys'" in acmctl(host, "reload", code=1)
    assert acmctl(host, "check", code=1).startswith("ACMD WARNING: /etc/rdma/ibacm_opts.cfg:3")
    assert "is 0" in acmctl(host, "log-level")


def test_port_down(own_host):
    host = own_host
    host.fabric.unlink(1)
    becomes(lambda: lookup(host, dst(node_ip(2))), None)
    for command in (["status"], ["top", "-d", "0.1"]):
        assert "critical: lab0 port 1: the port is not active" in acmctl(host, *command)
    assert "check its cable" in acmctl(host, "check", code=2)
    assert "The endpoint step failed: lab0 port 1" in acmctl(host, "explain", node_ip(2), code=1)
    assert "no InfiniBand port is active" in acmctl(host, "warm", code=1)
    assert re.search("link +broken", acmctl(host, "doctor", code=1))
    assert 'acmd_port_up{device="lab0",port="1"} 0.0' in acmctl(host, "metrics")


def test_no_sm(own_host):
    host = own_host
    acmctl(host, "resolve", node_ip(2))
    host.fabric.stop_sm()
    assert "no reply from the SA" in within(3, lambda: acmctl(host, "check", code=1))
    assert "Next: check the subnet manager with sminfo" in acmctl(host, "explain", node_ip(3), code=1)
    assert "silent" in acmctl(host, "status")
    assert "sminfo" in acmctl(host, "verify", code=1)
    assert "the SA gave no table" in acmctl(host, "warm", code=1)
    acmctl(host, "resolve", node_ip(2))
    assert "1 of 1 answered" in acmctl(host, "ping", node_name(2))
    assert acmctl(host, "check", "--critical-only").startswith("ACMD WARNING")
    assert re.search("SA over umad +broken", acmctl(host, "doctor", code=1))

    told = acmctl(host, "history", "--since", "5m", "--user", "root", node_ip(3))
    assert re.search(
        rf"lab0 port 1: no reply from the SA.*\n.* lab0/1 +{node_ip(3)} +\d+ +acmctl +root +- +path step failed", told
    )
    assert node_ip(3) not in acmctl(host, "history", "--user", "nobody") + acmctl(host, "history", "--job", "1")
    assert acmctl(host, "history", "--since", "0s") == ""


def test_unprivileged_user_cannot_change_anything(host):
    def as_nobody(command):
        program = (
            "import os, socket; os.chdir('/run'); os.setuid(65534); s = socket.socket(socket.AF_UNIX);"
            f"s.connect('acmd.sock'); s.send(b'{json.dumps({'command': command})}\\n'); print(s.makefile().readline())"
        )
        return json.loads(host.run(sys.executable, "-c", program).stdout)

    assert as_nobody("status")["result"]["ports"]
    assert [as_nobody(command)["kind"] for command in ("flush", "warm", "reload", "log-level")] == ["denied"] * 4


@pytest.mark.parametrize("start", [start_acmd, start_ibacm])
def test_python_client(shared_fabric, start):
    host = start(shared_fabric.host(1), hosts=hosts_file([2])).host
    truth = true_path(host, 2)
    with Client(host.run_dir / "ibacm-unix.sock") as acm:
        route = acm.resolve(node_ip(2))
        others = [acm.resolve(node_name(2), host.name), acm.resolve_gid(truth.dgid), acm.resolve_lid(truth.dlid)]
        assert [PathRecord.parse(each.path_data[8:]) for each in (route, *others)] == [truth] * 4
        assert route.source == host.ip and gid_text(acm.query_sa(route.path).dgid) == truth.dgid
        (endpoint,) = acm.endpoints()
        assert (endpoint.port, endpoint.pkey) == (1, 0xFFFF) and host.name in endpoint.addresses
        assert acm.counters().resolves >= 5
        with pytest.raises(AcmError):
            acm.resolve_gid(str(node_gid(999)))
