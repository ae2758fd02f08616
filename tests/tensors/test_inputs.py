import json

import numpy as np
import pytest

from primserve import InputError
from primserve.ledger import Charge
from primserve.native import DTYPES
from primserve.tensors import inputs
from primserve.tensors.json_reader import SHORT_TEXT, read_object


def as_input(value, dtype):
    return inputs.as_input(value, dtype, Charge())


@pytest.mark.parametrize("length", [1, 5000], ids=["short text", "long text"])
def test_a_large_integer_beside_a_float_stays_exact(length):
    body = json.dumps({"inputs": {"x": [2.0, 2**60 + 1] + [7] * length}}).encode()
    given = read_object(body, 32, Charge())["inputs"]["x"]
    assert as_input(given, "s64").tolist() == [2, 2**60 + 1] + [7] * length


def given(values, length):
    """A long text has another parser, and so has a long array in it."""
    text = json.dumps({"inputs": {"x": values}}).replace("[", "[" + " " * length, 1)
    return read_object(text.encode(), 32, Charge())["inputs"]


@pytest.mark.parametrize("length", [0, SHORT_TEXT])
@pytest.mark.parametrize("neighbours", [[], [1], [1.0], [-1]])
@pytest.mark.parametrize("dtype", ["s64", "s32", "s16", "s8", "u64", "u32", "u16", "u8"])
def test_an_integer_beyond_its_type_is_refused(dtype, neighbours, length):
    limits = np.iinfo(DTYPES[dtype])
    beyond_64_bits = [-(2**63) - 1, -(2**63) - 1024, -(2**63) - 1025, 2**64, 2**64 + 1, 10**400]
    for number in [limits.min - 1, limits.max + 1, 2**63, 2**64 - 1, *beyond_64_bits]:
        if limits.min <= number <= limits.max:
            continue
        with pytest.raises(InputError, match=f"expected {dtype}"):
            as_input(given([*neighbours, number], length)["x"], dtype)
    ends = [limits.min, limits.max]
    assert as_input(given(ends, length)["x"], dtype).tolist() == ends


@pytest.mark.parametrize("length", [0, SHORT_TEXT])
@pytest.mark.parametrize("neighbour", [1, 0.5, "Infinity"])
@pytest.mark.parametrize("number", [-(2**63) - 1, 2**64 + 1, 10**20])
def test_an_integer_beyond_64_bits_is_rounded_for_f32(number, neighbour, length):
    found = as_input(given([[neighbour, number]], length)["x"], "f32")
    assert np.float32(found).tolist() == np.float32([[float(neighbour), float(number)]]).tolist()
    with pytest.raises(InputError, match="expected f32"):
        as_input(given([[neighbour, 10**400]], length)["x"], "f32")


@pytest.mark.parametrize("number", [-(2**63), 2**63 - 1])
def test_the_ends_of_s64_stay_exact_beside_a_float(number):
    assert as_input([2.0, number, 2**60 + 1], "s64").tolist() == [2, number, 2**60 + 1]
