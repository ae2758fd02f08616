import subprocess
import sys
from pathlib import Path

import pytest

SCHEMAS = sorted((Path(__file__).parents[2] / "service").rglob("*.proto"))


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda path: path.name)
def test_the_descriptor_set_is_current(schema, tmp_path):
    fresh = tmp_path / "fresh.binpb"
    options = [f"-I{schema.parent}", f"--descriptor_set_out={fresh}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, schema], check=True)
    assert schema.with_suffix(".binpb").read_bytes() == fresh.read_bytes(), "run `make protos`"
