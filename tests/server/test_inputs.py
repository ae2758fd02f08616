import json

import pytest

from primserve.server.codecs.inputs import as_input
from primserve.server.codecs.json_tensors import read_object


@pytest.mark.parametrize("length", [1, 3000], ids=["short text", "long text"])
def test_a_large_integer_beside_a_float_stays_exact(length):
    body = json.dumps({"inputs": {"x": [2.0, 2**60 + 1] + [7] * length}}).encode()
    given = read_object(body, 32)["inputs"]["x"]
    assert as_input(given, "s64").tolist() == [2, 2**60 + 1] + [7] * length
