"""usage: python -m tests.lab.inside.unknown_layout CLASS FIRST_FIELD CHECK...

Runs checks of the contract with a pyverbs in which one class has something else where its C pointer should be. The
ctypes binding must take over.
"""

import ctypes
import sys

import trio

from acmd.host.verbs import pyverbs
from tests.lab.inside import contract

MODULES = {"Context": "device", "QP": "qp", "CompChannel": "cq"}
ZEROS = ctypes.create_string_buffer(4096)
FIRST_FIELDS = {"null": 0, "unmapped": 8, "huge": 2**64 - 1, "readable": ctypes.addressof(ZEROS)}


def change_layout(name, first_field):
    verbs = pyverbs.load()
    kind, c_object = getattr(getattr(verbs, MODULES[name]), name), pyverbs._c_object

    def with_other_field(wrapper, *arguments, **expected):
        """pyverbs needs its pointer back before it runs again."""
        field = ctypes.c_uint64.from_address(id(wrapper) + verbs.base.PyverbsCM.__basicsize__)
        pointer = field.value
        field.value = first_field if isinstance(wrapper, kind) else pointer
        try:
            return c_object(wrapper, *arguments, **expected)
        finally:
            field.value = pointer

    pyverbs._c_object = with_other_field


if __name__ == "__main__":
    change_layout(sys.argv[1], FIRST_FIELDS[sys.argv[2]])
    trio.run(contract.main, contract.CHECKS, "ctypes", *sys.argv[3:])
