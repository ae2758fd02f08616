import json
import random

import numpy as np
import pytest

from primserve import InputError
from primserve.formats.values import to_array
from primserve.tensors.json_tensors import read_object


def damage(nested, chance):
    """Wraps, unwraps, drops or moves an item somewhere in the lists."""
    while nested and isinstance(inner := chance.choice(nested), list) and chance.random() < 0.7:
        nested, outer = inner, nested
        if nested and chance.random() < 0.2 and isinstance(other := chance.choice(outer), list):
            other.append(nested.pop())
            return
    if nested:
        index = chance.randrange(len(nested))
        nested[index : index + 1] = chance.choice([[[nested[index]]], [1], [], [[]], [[1, 2]]])


def test_the_fast_reader_agrees_with_json_and_numpy_on_what_is_rectangular():
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        shape = chance.choices(range(4), weights=(1, 5, 5, 5), k=chance.randint(1, 4))
        nested = (np.arange(np.prod(shape)) * chance.choice([1, 0.5])).reshape(shape).tolist()
        for _ in range(chance.randint(0, 2)):
            damage(nested, chance)
        text = json.dumps({"inputs": {"x": nested}}, indent=chance.choice([None, 1])).encode()
        found = read_object(text.ljust(5000), 32)["inputs"]["x"]
        try:
            expected = np.array(nested, np.float32)
        except ValueError:
            with pytest.raises(InputError, match="rectangular"):
                to_array(found, "f32", InputError)
            outcomes.add("ragged")
        else:
            assert isinstance(found, np.ndarray)
            np.testing.assert_array_equal(to_array(found, "f32", InputError), expected, strict=True)
            outcomes.add("regular")
    assert outcomes == {"ragged", "regular"}


def test_an_array_longer_than_simdjson_counts():
    count = 2**24 + 5
    found = read_object(b'{"data": [[' + b"0," * (count - 1) + b"7]]}", 32)["data"]
    assert (np.shape(found), found[0][-1]) == ((1, count), 7)
