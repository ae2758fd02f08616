import io
import random

import numpy as np
import pytest

from primserve import InputError
from primserve.ledger import Charge, OverBudgetError
from primserve.tensors.numpy_files import read_npy, read_npz


def npy(header, data=b""):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-1, -1)}",
        f"{{'descr': '<f4', 'fortran_order': False, 'shape': (0, {10**30})}}",
        f"{{'descr': '<f4', 'fortran_order': False, 'shape': {(1,) * 100}}}",
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        "{'descr': [()], 'fortran_order': False, 'shape': (1,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (True,), 1: 2}",
        "{[]: 1}",
        "-" * 9000 + "1",
        "(" * 9000,
        "  a\n b",
    ],
    ids=range(10),
)
def test_a_malformed_header_is_the_callers_fault(header):
    with pytest.raises(InputError, match="npy file"):
        read_npy(npy(header, bytes(4)))


def test_a_damaged_archive_is_read_or_refused_by_name():
    np.savez_compressed(file := io.BytesIO(), x=np.arange(4))
    chance, outcomes = random.Random(0), set()
    for _ in range(2000):
        data = bytearray(file.getvalue())
        data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
        try:
            for array in read_npz(bytes(data), Charge(), 10**6).values():
                assert array.tolist() == [0, 1, 2, 3]
            outcomes.add("read")
        except (InputError, OverBudgetError):
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
