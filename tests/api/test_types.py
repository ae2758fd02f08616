"""Doubles, wide unsigned integers and the small types, over HTTP."""

import json

import numpy as np
import pytest

from tests.harness import refusal

VALUES = [
    ("f64", "FP64", "f8", [0.1, 1 + 2**-52, -1e300]),
    ("u64", "UINT64", "u8", [0, 2**63 + 1, 2**64 - 1]),
    ("f8e5m2", "FP32", "f4", [0.75, -57344.0, 0.0]),
    ("s4", "INT8", "i1", [-8, 0, 7]),
]


@pytest.mark.parametrize("repeats", [1, 3000], ids=["short text", "long text"])
@pytest.mark.parametrize(("model", "datatype", "sent_as", "values"), VALUES)
def test_values_come_back_exactly(server, model, datatype, sent_as, values, repeats):
    values, route = values * repeats, f"/v2/models/{model}/infer"
    assert server.infer(model, x=[values]).json() == {"outputs": {"y": [values]}}

    tensor = {"name": "x", "datatype": datatype, "shape": [1, len(values)]}
    reply = server.http.post(route, json={"inputs": [tensor | {"data": values}]})
    assert reply.json()["outputs"] == [tensor | {"name": "y", "data": values}]

    data = np.array(values, sent_as).tobytes()
    inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    length = "inference-header-content-length"
    reply = server.http.post(route, content=head + data, headers={length: str(len(head))})
    assert reply.content[int(reply.headers[length]) :] == data


@pytest.mark.parametrize(("model", "value"), [("u32", -1), ("u64", 2**64), ("s4", 8)])
def test_a_value_outside_its_type_is_refused(server, model, value):
    assert f"expected {model}" in refusal(server.infer(model, x=[[1, value]]), 400)
