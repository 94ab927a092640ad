"""What this machine is made of: its adapters' models and firmware, and its software. A bug report needs these."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from pathlib import Path

from acmd.wire.control.diagnosis import AdapterFacts, SystemFacts

_ADAPTERS = Path("/sys/class/infiniband")


def _attribute(device: str, name: str) -> str | None:
    with suppress(OSError):
        return (_ADAPTERS / device / name).read_text(errors="replace").strip()
    return None


def board_id(device: str) -> str | None:
    """The adapter's model, which NVIDIA calls its PSID. The driver keeps it in memory, so no firmware is asked."""
    return _attribute(device, "board_id")


def _adapter(device: str) -> AdapterFacts:
    driver = _ADAPTERS / device / "device/driver"
    return AdapterFacts(
        device=device,
        model=_attribute(device, "hca_type"),
        board_id=board_id(device),
        firmware=_attribute(device, "fw_ver"),
        driver=driver.resolve().name if driver.exists() else None,
    )


def _rdma_core() -> str | None:
    """The release of the libibverbs that this process has loaded. It ends the name libibverbs.so.1.14.44.0."""
    match = re.search(r"/libibverbs\.so\.1\.\d+\.([\d.]+)", Path("/proc/self/maps").read_text(errors="replace"))
    return match[1] if match else None


def system_facts(devices: list[str]) -> SystemFacts:
    distribution = None
    with suppress(OSError):
        distribution = platform.freedesktop_os_release().get("PRETTY_NAME")
    return SystemFacts(
        machine=platform.machine(),
        distribution=distribution,
        rdma_core=_rdma_core(),
        adapters=tuple(map(_adapter, devices)),
    )
