"""Reads ServingRuntimes, one JSON object a line, and prints `ok` or the fault of each.

It is a program because KServe's gRPC messages and Triton's cannot share a process.
"""

import json
import re
import sys

import kserve.models
import kubernetes.client


def build(kind, value):
    """As KServe's client reads an object, except that an unknown field or a wrong type fails."""
    if element := re.fullmatch(r"(?:list|List)\[(.*)]", kind):
        assert isinstance(value, list)
        return [build(element[1], each) for each in value]
    if element := re.fullmatch(r"[Dd]ict[(\[]str, (.*)[)\]]", kind):
        return {key: build(element[1], each) for key, each in value.items()}
    if kind in ("str", "int", "bool", "object"):
        assert kind in ("object", type(value).__name__), value
        return value
    model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
    names = {wire: name for name, wire in model.attribute_map.items()}
    return model(**{names[k]: build(model.openapi_types[names[k]], v) for k, v in value.items()})


for line in sys.stdin:
    try:
        build("V1alpha1ServingRuntime", json.loads(line))
        print("ok")
    except KeyError as error:
        print(f"unknown field {error}")
