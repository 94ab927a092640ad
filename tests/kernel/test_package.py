"""What installing the package does to a running node."""

import pytest

LIMITS = "/proc/sys/net/ipv4/neigh/default"
UNRELATED = "net/ipv4/neigh/default/gc_thresh1"
POSTINST = "/mnt/package/DEBIAN/postinst configure"


def limits(guest) -> list[int]:
    return [int(each) for each in guest.run(f"cat {LIMITS}/gc_thresh2 {LIMITS}/gc_thresh3").split()]


def set_limits(guest, soft: int, hard: int) -> None:
    guest.run(f"echo {soft} >{LIMITS}/gc_thresh2; echo {hard} >{LIMITS}/gc_thresh3")


def test_the_neighbour_tables_limits_are_raised_at_boot(guest):
    assert limits(guest) == [32768, 65536]


@pytest.mark.parametrize(
    ("before", "site_file", "after"),
    [
        pytest.param([512, 1024], "", [32768, 65536], id="Linux's defaults"),
        pytest.param([512, 1024], "net.ipv4.neigh.default.gc_thresh3 = 99999", [32768, 99999], id="a site's file"),
        pytest.param([100000, 200000], "", [100000, 200000], id="a site's script"),
    ],
)
def test_installing_raises_only_the_limits_that_the_site_has_not_chosen(guest, cleanup, before, site_file, after):
    cleanup.callback(set_limits, guest, *limits(guest))
    cleanup.callback(guest.run, "rm -r /etc/sysctl.d")
    set_limits(guest, *before)
    guest.run(f"mkdir /etc/sysctl.d; printf '%s\\n' '{site_file}' '{UNRELATED} = 77' >/etc/sysctl.d/50-site.conf")
    guest.run(POSTINST)
    assert limits(guest) == after
    assert guest.run(f"cat /proc/sys/{UNRELATED}") != "77"
