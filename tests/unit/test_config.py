"""The files, as people really save them."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acmd.config.addresses import MAX_ASSIGNMENTS, read_assignments
from acmd.config.hosts import Hosts, read_hosts
from acmd.config.lines import MAX_PROBLEMS_PER_FILE, Problems
from acmd.config.options import OPTIONS, Options, OptionSource, read_options
from acmd.config.routes import DumpedPath, read_routes
from acmd.config.settings import Files
from acmd.wire.address import Address
from acmd.wire.ib import parse_gid

DUMP = """Switch 0x0002c90200004100, base LID 1, "leaf, top", port 0
# LID  : SL : MTU : RATE
0x0007 : 1 : 4 : 7

Channel Adapter 0x0002c90300001a07, base LID 7, "node7 #1", port 1
# LID, SL, MTU, RATE
0x0001 : 0 : 5 : 16
0x0007 : 3 : 5 : 17
0x0008 : 0 : 5 : 16
0x0009 : UNREACHABLE

Channel Adapter 0x0002c90300001a09, base LID 9, "node9", port 1
0x0001 : 2 : 4 : 7
"""
READERS = {
    "options": (lambda path, problems: read_options(path, problems)[0], "timeout 400\nroute_prot acm\nmin_rate 100\n"),
    "addresses": (
        lambda path, problems: [a._replace(spelling="") for a in read_assignments(path, problems, allow_ips=True)],
        "node7 mlx5_0 1 default\n2001:2::a mlx5_0 2 0x80ab\n",
    ),
    "hosts": (read_hosts, "[]\nnode7 fe80::2:c903:0:1a07\n[pkey = 0x80ab]\n10.1.0.7 fe80::2:c903:0:1a07\n"),
    "routes": (lambda path, problems: read_routes(path, problems, (0x0002C90300001A07, 7)), DUMP),
}
HABITS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", " \t"),
    "capitals": str.upper,
    "blank lines and indents": lambda text: text.replace("\n", "\n \n\n  "),
    "trailing comments": lambda text: text.replace("\n", " # café, a note\n"),
    "no last newline": str.rstrip,
    "repeated": lambda text: text + text,
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "file"

    def read(kind, content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        problems = Problems()
        return READERS[kind][0](path, problems), [text.removeprefix(f"{path}:") for text in problems.messages]

    return read


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("kind", READERS)
def test_habits_change_nothing(read, kind, habit):
    clean, _ = read(kind, READERS[kind][1])
    found, problems = read(kind, HABITS[habit](READERS[kind][1]))
    if kind == "addresses":
        found = list(dict.fromkeys(found))
    assert clean and (found, problems) == (clean, [])


@pytest.mark.parametrize("kind", READERS)
def test_utf16_is_named_as_the_cause(read, kind):
    assert "save the file as UTF-8" in read(kind, READERS[kind][1].encode("utf-16"))[1][0]


@given(st.sampled_from(sorted(READERS)), st.binary(max_size=40), st.integers(0, 300))
def test_damage_anywhere_is_survived(read, kind, damage, at):
    clean = READERS[kind][1].encode()
    found, problems = read(kind, clean[:at] + damage + clean[at:])
    assert found is not None and len(problems) <= MAX_PROBLEMS_PER_FILE + 1


def test_options_are_converted_once(read):
    options, problems = read(
        "options", "timeout 400\nroute_timeout 2\naddr_timeout -1\nmin_mtu 4096\nprovider ibacmp default"
    )
    assert problems == []
    assert options == Options(timeout_s=0.4, route_timeout_s=120, addr_timeout_s=float("inf"), min_mtu_code=5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timout 5", "2: unknown option 'timout'; did you mean timeout?"),
        ("timeout=5", "2: 'timeout=5': put a space between name and value, not '='"),
        ("timeout 2 weeks", "2: timeout cannot be '2 weeks'; it takes 1 to 600000 ms, or a time such as 2 s"),
        ("retries\u200b 5", "2: this line holds the invisible character U+200B; delete it"),
        ("retries", "2: retries has no value; it takes 0 to 100"),
        ("server_mode tcp", "2: server_mode cannot be 'tcp'; it takes unix, loop, open"),
        ("log_file = /tmp/x", "2: log_file cannot be '= /tmp/x'; it takes a path, stdout, stderr"),
    ],
)
def test_bad_option_is_reported_and_the_default_applies(read, line, message):
    assert read("options", f"# first\n{line}\n") == (Options(), [message])


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("timeout 3 s", {"timeout_s": 3}),
        ("timeout 1.5s", {"timeout_s": 1.5}),
        ("timeout 400 MS", {"timeout_s": 0.4}),
        ("timeout 400#short", {"timeout_s": 0.4}),
        ("route_timeout 10min", {"route_timeout_s": 600}),
        ("route_timeout 30 seconds", {"route_timeout_s": 30}),
        ("addr_timeout 2 h", {"addr_timeout_s": 7200}),
        ("min_mtu 4096 bytes", {"min_mtu_code": 5}),
        ("min_rate 2.5 Gb/s", {"min_rate_code": 2}),
        ("log_file /var/log/acm#1.log # a note", {"log_file": "/var/log/acm#1.log"}),
        ("provider ibssa 0xFE80000000000000", {}),
    ],
)
def test_option_is_read_as_its_writer_meant(read, line, meant):
    assert read("options", line) == (Options(**meant), [])


@pytest.mark.parametrize(
    "line",
    [
        "timeout 3 000",
        "timeout 3.000",
        "timeout 3.000 ms",
        "timeout 2.5",
        "timeout 11 min",
        "timeout 5 m",
        "timeout 400 retries 3",
        "route_timeout 1 h 30 min",
        "min_mtu 4096 kB",
        "min_rate 100 MB/s",
        "server_port 7000 7001",
        "log_file /var/log/my acm.log",
        "log_file syslog",
        "log_file -",
        "lock_file none",
        "log_file ~/acm.log",
        "lock_file $RUN/acm.pid",
        "addr_data_file /etc/hosts.data;",
        "metrics_address 10.1.0.7 9100",
        "provider ibacmp default ibssa",
    ],
)
def test_value_that_is_in_doubt_is_quoted_whole_and_not_used(read, line):
    name, _, value = line.partition(" ")
    options, (problem,) = read("options", line)
    assert options == Options() and problem.startswith(f"1: {name} cannot be {value!r}; it takes ")


@pytest.mark.parametrize("option", OPTIONS.values(), ids=lambda option: option.name)
def test_no_option_drops_a_word(read, option):
    value = option.default or {"log_file": "stdout", "server_mode": "unix"}.get(option.name, "9100")
    assert read("options", f"{option.name} {value}")[1] == []
    (problem,) = read("options", f"{option.name} {value} stray")[1]
    assert "stray" in problem


@pytest.mark.parametrize(
    ("kind", "entry", "rest"),
    [
        ("options", "server_mode unix", "; local only"),
        ("addresses", "node7 mlx5_0 1 0x8001", "0x8002"),
        ("hosts", "10.1.0.7 fe80::7", "node7"),
        ("hosts", "10.1.0.7 fe80::7 0xaabbcc 0x80", "1"),
    ],
)
def test_words_after_a_whole_entry_are_named_and_the_entry_counts(read, kind, entry, rest):
    found, (problem,) = read(kind, f"{entry} {rest}")
    assert (found, []) == read(kind, entry)
    assert problem.startswith(f"1: {rest!r} is left over")


@pytest.mark.parametrize(("kind", "rest"), [("hosts", "fe80::7"), ("addresses", "mlx5_0 1 default")])
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("10.1.0.7/24", "has a prefix length"),
        ("fd00::7/64", "has a prefix length"),
        ("fe80::7%ib0", "has a zone"),
        ("10.1.0.7-9", "is not a valid IP address"),
        ("1O.1.0.7", "is not a valid IP address"),
        ("10.1.0.7-10.1.0.9", "is not a valid IP address"),
        ("10.1.x.x", "is not a valid IP address"),
        ("10.1.0.7,", "is not a valid IP address"),
        ("10.1.0.7:7471", "is not a valid IP address"),
        ("[fd00::7]", "is not a valid IP address"),
        ("node[1-4]", "is not one name"),
        ("node7,node7-ib", "is not one name"),
        ('"node7"', "is not one name"),
        (";node7", "is not one name"),
    ],
)
def test_mistyped_address_does_not_become_a_name(read, kind, rest, address, cause):
    found, (problem,) = read(kind, f"{address} {rest}")
    assert not found and problem.startswith(f"1: {address!r} {cause}")


@pytest.mark.parametrize(
    "name", ["7node", "node_7-ib0.8001", "node7.rack1.example.org", "10.1.0.7.example.org", "nœud"]
)
def test_unusual_names_are_names(read, name):
    assert read("hosts", f"{name} fe80::7") == (Hosts({Address.parse(name): parse_gid("fe80::7")}), [])


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("addresses", "node7 mlx5_0, 1 default"),
        ("hosts", "node7 fe80::7%ib0"),
        ("hosts", "[pkey=8001] node7 fe80::7"),
        ("hosts", "[pkey=io]\nnode7 fe80::7"),
    ],
)
def test_other_mistyped_fields_are_reported(read, kind, line):
    found, problems = read(kind, line)
    assert not found and len(problems) == 1


def test_each_option_knows_its_source(tmp_path):
    (path := tmp_path / "ibacm_opts.cfg").write_text("timeout 1\n\nTIMEOUT 3 s\nretries many\n")
    sources = Files(directory=tmp_path).read().sources
    assert sources["timeout"] == OptionSource("3 s", path, 3)
    assert (sources["retries"], sources["log_file"]) == (OptionSource("2"), OptionSource(None))
    assert list(sources) == [option.name for option in OPTIONS.values()]


def test_hosts_take_no_more_memory_than_the_manual_says(tmp_path):
    count = 21846  # one more than a dictionary holds before it grows
    (tmp_path / "hosts").write_text("".join(f"n{number:062} fe80::1:{number:x}\n" for number in range(count)))
    tracemalloc.start()
    hosts = read_hosts(tmp_path / "hosts", Problems())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(hosts) == count and peak < count * 400


@pytest.mark.parametrize(
    ("gid", "cause"),
    [
        ("00:02:c9:03:00:00:00:0d", "is a GUID or a link address in bytes"),
        ("80:00:00:48:FE:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:0d", "is a GUID or a link address in bytes"),
        ("::ffff:10.1.0.7", "holds an IPv4 address"),
        ("0000:0000:0000:0000:0000:ffff:0a01:0007", "holds an IPv4 address"),
        ("fe80::10.1.0.7", "holds an IPv4 address"),
        ("::2:c903:0:d", "has no subnet prefix"),
        ("::1", "has no subnet prefix"),
        ("fe80::", "is not the GID of a port"),
        ("ff12:401b:ffff::1", "is not the GID of a port"),
        ("0002:c903:0000:000d", "is not a GID"),
        ("0x0002c9030000000d", "is not a GID"),
    ],
)
def test_what_cannot_be_a_ports_gid_is_named(read, gid, cause):
    found, (problem,) = read("hosts", f"node7 {gid}")
    assert not found and gid in problem and cause in problem


@pytest.mark.parametrize("gid", ["fe80:0000:0000:0000:0002:c903:0000:000d", "fec0:0:0:1:2:c903:0:d", "0:0:0:1::d"])
def test_a_gid_may_have_any_subnet_prefix(read, gid):
    assert read("hosts", f"node7 {gid}") == (Hosts({Address.parse("node7"): parse_gid(gid)}), [])


@pytest.mark.parametrize("name", ["log_file", "lock_file", "addr_data_file", "route_data_file"])
@pytest.mark.parametrize("folder", ["/var/log/", "/etc", "/nowhere/", "/nowhere/."])
def test_a_directory_is_not_taken_for_a_file(read, name, folder):
    problem = f"1: {name} cannot be {folder!r}; that is a directory; name a file"
    assert read("options", f"{name} {folder}") == (Options(), [problem])


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("addr_data_file /srv/hosts", "addr_preload acm_hosts"),
        ("route_data_file /srv/routes", "route_preload opensm_full_v1"),
        ("metrics_address 0.0.0.0", "metrics_port"),
    ],
)
def test_an_option_that_needs_another_says_so(read, line, needed):
    assert read("options", f"\n{line}")[1] == [f"2: {line.split()[0]} has no effect without {needed}"]
    assert read("options", f"{line}\n{needed if ' ' in needed else needed + ' 9100'}")[1] == []


def test_a_tcp_port_with_no_tcp_listener_is_reported(read):
    problem = "2: server_port has no effect without server_mode loop or open"
    assert read("options", "server_mode unix\nserver_port 7000")[1] == [problem]


def test_address_file_is_bounded(read):
    found, (problem,) = read("addresses", "a d 1 default\n" * (MAX_ASSIGNMENTS + 2))
    assert len(found) == MAX_ASSIGNMENTS and "the rest is not read" in problem


@pytest.mark.parametrize(
    ("old", "new", "lids", "problem"),
    [
        ("0x0008 : 0 : 5 : 16", "0x0001 : 1 : 5 : 16", [7], "9: LID 1 has another row above"),
        ("0x0008 : 0 : 5 : 16", "0x0009 : 0 : 5 : 16", [1, 7], "10: LID 9 has another row above"),
        ("0x0001 : 0 : 5 : 16", "0001 : 0 : 5 : 16", [7], "7: expected LID : SL"),
        ("0x0001 : 0 : 5 : 16", "0x0001 : 0 : 5 : 16 : 18", [7], "7: expected LID : SL"),
        ("base LID 9,", "base LID 1,", [7], "12: another port has LID 1 above"),
        ("base LID 9,", "base LID 9 1,", [1, 7], "12: expected a heading"),
        (', base LID 9, "node9", port 1', " base LID 9", [1, 7], "12: expected a heading"),
        ("Switch", "0x0007 : 0 : 5 : 16\nSwitch", [1, 7], "1: expected a heading"),
    ],
)
def test_route_in_doubt_is_reported_and_not_used(read, old, new, lids, problem):
    routes, problems = read("routes", DUMP.replace(old, new))
    assert [route.lid for route in routes] == lids
    assert len(problems) == 1 and problems[0].startswith(problem)


def test_bad_address_lines_are_skipped(read):
    found, problems = read(
        "addresses", "a mlx5_0 1\nb mlx5_0 x default\nc mlx5_0 1 8000\n10.0.0.300 d 1 ffff\ngood d 1 ffff\n"
    )
    assert [str(each.address) for each in found] == ["good"]
    assert [text.partition(":")[0] for text in problems] == ["1", "2", "3", "4"]


def test_hosts_file_may_have_partitions_and_ipoibs_columns(read):
    hosts, problems = read("hosts", "[pkey = 6FFF]\n10.1.0.7 fe80::7 0xaabbcc 0x80\n[]\nx fe80::1\nX fe80::2\ny ::\n")
    everywhere = {Address.parse("x"): parse_gid("fe80::2")}
    assert hosts.in_partition(0xFFFF) == everywhere
    assert hosts.in_partition(0xEFFF) == everywhere | {Address.parse("10.1.0.7"): parse_gid("fe80::7")}
    assert problems == ["5: x was fe80::1 above; this line wins", "6: :: is not the GID of a port"]


def test_routes_come_from_the_own_section_only(read):
    assert read("routes", DUMP)[0] == [
        DumpedPath(0x0002C90200004100, 1, 0, 5, 16),
        DumpedPath(0x0002C90300001A07, 7, 3, 5, 17),
    ]


def test_bad_route_is_reported_by_number_and_the_rest_loads(read):
    routes, problems = read("routes", DUMP.replace("0x0001 : 0 : 5 : 16", "0x0001 : 0 : 9 : 16"))
    assert [route.lid for route in routes] == [7]
    assert problems == ["7: the LID, SL, MTU code or rate code is out of range"]


def test_rows_under_a_damaged_heading_are_not_taken_for_ours(read):
    routes, problems = read("routes", DUMP.replace("0x0001 : 0 : 5 : 16\n", "").replace("base LID 9", "bse LID 9"))
    assert [route.lid for route in routes] == [7]
    assert problems[0].startswith("11: expected a heading")


def test_dump_is_read_in_memory_proportional_to_one_section(tmp_path):
    nodes, path = 1500, tmp_path / "dump"
    rows = "".join(f"{lid:#06x} : 0  : 5   : 16\n" for lid in range(1, nodes + 1))
    with path.open("w") as file:
        for lid in range(1, nodes + 1):
            file.write(f'Channel Adapter {lid:#018x}, base LID {lid}, "n", port 1\n{rows}\n')
    tracemalloc.start()
    routes = read_routes(path, Problems(), (700, 700))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(routes) == nodes
    assert peak < path.stat().st_size / 10


def test_endless_line_is_refused(read):
    assert "the rest is not read" in read("hosts", b"x" * 100_000)[1][0]


def test_only_a_named_file_must_exist(tmp_path):
    assert Files(directory=tmp_path).read().problems == []
    settings = Files(tmp_path / "o", tmp_path / "a").read()
    assert len(settings.problems) == 2 and settings.assignments is None
