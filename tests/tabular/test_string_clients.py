"""BYTES through the stock tritonclient."""

from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

TEXTS = ["", "née 🙂", 'a"b\0']


@pytest.fixture(params=["json", "binary", "grpc"])
def client(request, string_server):
    is_grpc = request.param == "grpc"
    module = tritonclient.grpc if is_grpc else tritonclient.http
    options = {} if is_grpc else {"binary_data": request.param == "binary"}

    def infer(model, texts, **classes):
        x = module.InferInput("x", [len(texts)], "BYTES")
        x.set_data_from_numpy(np.array(texts, object), **options)
        wanted = [
            module.InferRequestedOutput(n, class_count=c, **options) for n, c in classes.items()
        ]
        result = stock.infer(model, [x], outputs=wanted)
        found = [result.as_numpy(name).ravel() for name in classes]
        return [[t.decode() if isinstance(t, bytes) else t for t in each] for each in found]

    address = string_server.started["grpc"] if is_grpc else string_server.address
    with closing(module.InferenceServerClient(address)) as stock:
        yield infer, stock


def test_strings_come_back_as_they_went(client):
    assert client[0]("echo", TEXTS, **{"Identity0.0": 0}) == [TEXTS]


def test_a_zip_maps_classes_are_the_labels(client):
    infer, _ = client
    assert infer("colours", ["blue"], label=0, scores=1) == [["kühl"], ["2.000000:1:kühl"]]
    with pytest.raises(InferenceServerException, match="strings, which have no classification"):
        infer("colours", ["blue"], label=1)


def test_metadata_and_config_name_the_type(client):
    _, stock = client
    assert "BYTES" in str(stock.get_model_metadata("echo"))
    assert "TYPE_STRING" in str(stock.get_model_config("echo"))
