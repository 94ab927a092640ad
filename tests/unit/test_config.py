"""The files, as people really save them."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acmd.config.addresses import read_assignments, read_hosts
from acmd.config.lines import MAX_PROBLEMS_PER_FILE, Problems
from acmd.config.options import Options, read_options
from acmd.config.routes import Route, read_routes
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
    "options": (read_options, "timeout 400\nroute_prot acm\nmin_rate 100\n"),
    "addresses": (
        lambda path, problems: [a._replace(spelling="") for a in read_assignments(path, problems, allow_ips=True)],
        "node7 mlx5_0 1 default\n2001:2::a mlx5_0 2 0x80ab\n",
    ),
    "hosts": (read_hosts, "node7 fe80::2:c903:0:1a07\n10.1.0.7 fe80::2:c903:0:1a07\n"),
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
        ("timeout 10s", "2: timeout cannot be '10s'; it takes 1 to 600000 ms"),
        ("retries", "2: retries has no value; it takes 0 to 100"),
        ("server_mode tcp", "2: server_mode cannot be 'tcp'; it takes unix, loop, open"),
        ("log_file = /tmp/x", "2: log_file cannot be '='; it takes a path, stdout, stderr"),
    ],
)
def test_bad_option_is_reported_and_the_default_applies(read, line, message):
    assert read("options", f"# first\n{line}\n") == (Options(), [message])


def test_bad_address_lines_are_skipped(read):
    found, problems = read(
        "addresses", "a mlx5_0 1\nb mlx5_0 x default\nc mlx5_0 1 8000\n10.0.0.300 d 1 ffff\ngood d 1 ffff\n"
    )
    assert [str(each.address) for each in found] == ["good"]
    assert [text.partition(":")[0] for text in problems] == ["1", "2", "3", "4"]


def test_hosts_file_ignores_further_columns_and_headings(read):
    hosts, problems = read("hosts", "[pkey = 6FFF]\n10.1.0.7 fe80::7 0xaabbcc 0x80\n[]\nx fe80::1\nX fe80::2\ny ::\n")
    assert hosts == {Address.parse("10.1.0.7"): parse_gid("fe80::7"), Address.parse("x"): parse_gid("fe80::2")}
    assert problems == ["5: x was fe80::1 above; this line wins", "6: :: is not the GID of a port"]


def test_routes_come_from_the_own_section_only(read):
    assert read("routes", DUMP)[0] == [Route(0x0002C90200004100, 1, 0, 5, 16), Route(0x0002C90300001A07, 7, 3, 5, 17)]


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
