"""What a release offered, or saved, works in every later one.

Never rewrite a model in repository/: add another. `primserve import` saved each from an ONNX file,
and the arrays beside it are ONNX Runtime's inputs and outputs for that file.
"""

import io
from pathlib import Path

import numpy as np
import pytest

import primserve
from tests.harness import Server
from tests.released import interface
from tests.support import assert_close

REPOSITORY = Path(__file__).with_name("repository")
CASES = sorted(REPOSITORY.glob("*/*.inputs.npz"))


@pytest.fixture(scope="module")
def offered():
    return interface.offered()


def test_nothing_public_has_gone_or_changed(offered):
    gone = "\n".join(sorted(interface.recorded() - offered))
    assert not gone, f"programs rely on these, so bring them back:\n{gone}"


def test_all_that_is_public_is_recorded(offered):
    new = "\n".join(sorted(offered - interface.recorded()))
    assert not new, f"to promise these, run `python -m tests.released.interface`:\n{new}"


@pytest.fixture(scope="module")
def server():
    with Server(REPOSITORY) as running:
        assert set(running.started["models"]) == {case.parent.name for case in CASES}
        yield running


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_a_saved_model_gives_its_outputs(server, case):
    def arrays(data):
        return dict(np.load(io.BytesIO(data)))

    expected = arrays(case.with_name(case.name.replace("inputs", "outputs")).read_bytes())
    route, headers = f"/models/{case.parent.name}/infer", {"accept": "application/x-npz"}
    served = server.http.post(route, content=case.read_bytes(), headers=headers)
    loaded = primserve.load(case.parent / "1").run(arrays(case.read_bytes()))
    for found in (loaded, arrays(served.content)):
        assert list(found) == list(expected)
        for name, array in expected.items():
            assert found[name].dtype == array.dtype
            assert_close(found[name], array)
