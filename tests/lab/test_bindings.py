"""One contract for both bindings of the verbs, and the layouts that the ctypes one relies on."""

import ctypes
import functools
import ipaddress
import json
import subprocess
import sys

import pytest

from acmd.host.verbs import abi as verbs_abi
from tests.lab.daemons import WITHOUT_PYVERBS
from tests.lab.inside import contract, hung_contract, unknown_layout

BINDINGS = {"pyverbs": (), "ctypes": WITHOUT_PYVERBS}
STRUCTURES = {
    verbs_abi.Device: "device",
    verbs_abi.ContextOps: "context_ops",
    verbs_abi.Context: "context",
    verbs_abi.DeviceAttr: "device_attr",
    verbs_abi.PortAttr: "port_attr",
    verbs_abi.AsyncEvent: "async_event",
    verbs_abi.CompChannel: "comp_channel",
    verbs_abi.Mr: "mr",
    verbs_abi.Qp: "qp",
    verbs_abi.QpCap: "qp_cap",
    verbs_abi.QpInitAttr: "qp_init_attr",
    verbs_abi.GlobalRoute: "global_route",
    verbs_abi.AhAttr: "ah_attr",
    verbs_abi.QpAttr: "qp_attr",
    verbs_abi.Sge: "sge",
    verbs_abi.RecvWr: "recv_wr",
    verbs_abi.SendWr: "send_wr",
    verbs_abi.Wc: "wc",
}
ALLOCATED_BY_LIBIBVERBS = {"context", "comp_channel", "mr", "qp"}
IN_A_UNION = {"ah": "wr.ud.ah", "remote_qpn": "wr.ud.remote_qpn", "remote_qkey": "wr.ud.remote_qkey"}
READ_PORT = """
import json
from acmd.host.verbs.libibverbs import open_context
from acmd.host.verbs.port_facts import PortReader
(port,) = PortReader("lab1", open_context("lab1")).read()
print(json.dumps([[gid.hex() for gid in port.gids], port.rate_code, port.omni_path]))
"""


@pytest.fixture(scope="module")
def host(make_module_fabric):
    host = make_module_fabric().host(1)
    host.plug(1, 7)
    return host


@functools.cache
def outcomes(host, program, binding):
    result = host.run(*BINDINGS[binding], sys.executable, "-m", program.__name__, binding, timeout=400)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("binding", BINDINGS)
def test_contract(host, binding, check):
    outcome = outcomes(host, contract, binding)[check]
    assert outcome == "ok", outcome


@pytest.mark.parametrize("check", hung_contract.CHECKS)
@pytest.mark.parametrize("binding", BINDINGS)
def test_contract_with_an_adapter_that_hangs(host, binding, check):
    outcome = outcomes(host, hung_contract, binding)[check]
    assert outcome == "ok", outcome


@pytest.mark.parametrize(
    ("kind", "first_field"),
    [*(("Context", each) for each in unknown_layout.FIRST_FIELDS), ("QP", "readable"), ("CompChannel", "unmapped")],
)
def test_ctypes_takes_over_from_a_pyverbs_of_unknown_layout(host, kind, first_field):
    checks = ["a_packet_arrives_whole_and_names_its_sender", "closing_fails_those_that_wait_and_all_later_use"]
    result = host.run(sys.executable, "-m", unknown_layout.__name__, kind, first_field, *checks, check=True)
    assert json.loads(result.stdout) == dict.fromkeys(checks, "ok")
    assert result.stderr.count(f"lays out its {kind} in an unknown way") == 1


def test_structures_and_constants_are_those_of_the_c_header():
    facts = [
        f"IBV_{name} == {value}" for name, value in vars(verbs_abi).items() if name.isupper() and type(value) is int
    ]
    assert set(STRUCTURES) == {
        each for each in ctypes.Structure.__subclasses__() if each.__module__ == verbs_abi.__name__
    }
    for structure, name in STRUCTURES.items():
        if name not in ALLOCATED_BY_LIBIBVERBS:
            relation = "<=" if name == "port_attr" else "=="
            facts.append(f"sizeof(struct ibv_{name}) {relation} {ctypes.sizeof(structure)}")
        for field, _ in structure._fields_:
            if not field.startswith("skipped"):
                offset = getattr(structure, field).offset
                facts.append(f"offsetof(struct ibv_{name}, {IN_A_UNION.get(field, field)}) == {offset}")
    source = "#include <infiniband/verbs.h>\n" + "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    result = subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def read_port(host, **files):
    host.write_sysfs("infiniband/lab1/ports/1", files)
    return json.loads(host.run(sys.executable, "-c", READ_PORT, check=True).stdout)


def test_gids_beyond_a_gap_are_found_and_empty_entries_left_out(host):
    alias = ipaddress.IPv6Address("fe80::2:c903:aa:1")
    gids, *_ = read_port(host, **{"gids/1": "fe80" + ":0000" * 7, "gids/3": alias.exploded})
    assert gids == [host.ports[1].gid.packed.hex(), alias.packed.hex()]


def test_a_link_faster_than_the_port_attribute_can_say(host):
    _, rate_code, _ = read_port(host, lab_width=4, lab_speed=128, rate="1600 Gb/sec (8X XDR)")
    assert rate_code == 25


@pytest.mark.parametrize(("driver", "omni_path"), [("hfi1", True), ("mlx5_core", False)])
def test_an_omni_path_adapter_is_known_by_its_driver(host, driver, omni_path):
    link = host.sys / "infiniband/lab1/device/driver"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(f"../../../bus/pci/drivers/{driver}")
    assert read_port(host)[2] is omni_path
