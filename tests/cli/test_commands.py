import json

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import primserve
from primserve.cli import app
from tests.architectures import tokens, transformer
from tests.support import (
    DIGITS,
    assert_matches_onnxruntime,
    network,
    op,
    primserve_command,
)


def test_version():
    assert primserve_command("--version") == f"primserve {primserve.__version__}\n"


@pytest.mark.parametrize("command", get_command(app).commands)
def test_help(command):
    """Square brackets in a help text are markup, and can break it."""
    assert f"{command} [OPTIONS]" in CliRunner().invoke(app, [command, "--help"]).output


def test_run_prints_json():
    answer = json.loads(primserve_command("run", DIGITS, DIGITS / "request.json"))
    assert np.argmax(answer["outputs"]["probabilities"]) == 2


def test_run_reads_and_writes_numpy_files_and_spells_out_what_json_lacks(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(network({"x": [3]}, op("Log", "x"))))
    np.save(tmp_path / "x.npy", [-1, 0, 1])
    answer = json.loads(primserve_command("run", tmp_path, tmp_path / "x.npy"))
    assert answer == {"outputs": {"y": ["NaN", "-Infinity", 0]}}
    primserve_command("run", tmp_path, tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    with np.load(tmp_path / "y.npz") as saved:
        np.testing.assert_array_equal(saved["y"], [np.nan, -np.inf, 0])


def test_run_takes_an_empty_batch_as_the_route_does(tmp_path):
    (request := tmp_path / "request").write_text('{"inputs": {"image": []}}')
    primserve_command("run", DIGITS, request, "-o", reply := tmp_path / "reply.json")
    assert json.loads(reply.read_text()) == {"outputs": {"probabilities": []}}


def test_import_saves_a_network_and_replaces_none_unasked(tmp_path):
    path, folder = transformer(tmp_path), tmp_path / "saved"
    primserve_command("import", path, "-o", folder)
    assert_matches_onnxruntime(primserve.load(folder), path, tokens(2, 7))
    assert "--force" in primserve_command("import", path, "-o", folder, status=1)


def test_inspect_shows_tensors_and_fused_primitives():
    text = primserve_command("inspect", DIGITS, "--dim", "batch=3")
    assert "[batch, 1, 8, 8]" in text
    assert any("[3, 16, 8, 8]" in line and "eltwise_relu" in line for line in text.splitlines())


def test_a_failure_is_one_line(tmp_path):
    message = primserve_command("inspect", tmp_path / "absent.onnx", status=1)
    assert message == f"error: cannot read {tmp_path / 'absent.onnx'}: No such file or directory\n"


def test_bench_profiles_and_compares(tmp_path):
    options = ("--dim", "sequence=9", "--seconds", "0.05", "--compare")
    text = primserve_command("bench", transformer(tmp_path), *options)
    assert "ids [1, 9]" in text
    rows = {line.split()[0]: line.split() for line in text.splitlines() if line.strip()}
    assert "1x3x9x16" in rows["attention"]
    assert float(rows["onnxruntime"][-1]) < 2e-5


def test_inspect_shows_a_wildcard_that_keeps_a_model_from_loading(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(network({"x": [1]}, op("Wildcard", "x"))))
    text = primserve_command("inspect", tmp_path)
    assert "Ops: Wildcard (1)" in text
    assert "needs ops[0] (Wildcard 'y')" in text


def test_a_file_of_inputs_may_hold_more_than_a_request_could(tmp_path):
    request = json.loads((DIGITS / "request.json").read_text())
    (tmp_path / "case.json").write_text(json.dumps(request | {"expected": [0] * 200_000}))
    printed = json.loads(primserve_command("run", DIGITS, tmp_path / "case.json"))
    assert np.argmax(printed["outputs"]["probabilities"]) == 2
