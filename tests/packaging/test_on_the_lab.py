"""The .deb's contents resolve against a real OpenSM, with nothing from the checkout or its virtual environment."""

import pytest

from tests.lab.conftest import fabric, lab_available, make_fabric  # noqa: F401
from tests.lab.daemons import WITHOUT_PYVERBS, start_acmd
from tests.lab.fabric.nodes import node_gid, node_ip
from tests.lab.programs import librdmacm_path, true_path
from tests.packaging.packages import unpack_deb


@pytest.mark.parametrize("prefix", [(), WITHOUT_PYVERBS], ids=["with pyverbs", "without pyverbs"])
def test_stock_librdmacm_gets_the_sas_path_from_the_packaged_daemon(fabric, deb, tmp_path, prefix):  # noqa: F811
    root, host = unpack_deb(deb, tmp_path / "root"), fabric.host(1)
    start_acmd(host, hosts=f"{node_ip(2)} {node_gid(2)}", command=(*prefix, root / "usr/sbin/acmd", "-P"))
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
    assert str(node_gid(2)) in host.run(root / "usr/bin/acmctl", "resolve", node_ip(2), check=True).stdout
