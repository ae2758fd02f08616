import shutil

import pytest

from primserve.native import SMALL_TYPES
from primserve.serving.signature import DATATYPES
from tests import harness
from tests.api.task_models import Oracle, write_models
from tests.chat_models import write_chat_models
from tests.support import DIGITS, op


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(DIGITS, folder / "digits")
    models = {
        "double": harness.times(2),
        "pair": harness.PAIR,
        "log": harness.LOG,
        "lookup": harness.LOOKUP,
        "mixing": harness.MIXING,
        "transpose": harness.network([op("StaticTranspose", "x", "y", order=[1, 0])]),
        "heavy": harness.HEAVY,
        "scalar": harness.identity(shape=()),
        "image": harness.identity(shape=("batch", 3, "height", "width")),
        "versioned/1": harness.times(1),
        "versioned/3": harness.times(3),
    }
    for dtype in DATATYPES.keys() - SMALL_TYPES:
        models[dtype] = harness.identity(dtype)
    for dtype in ("f8e5m2", "s4"):
        models[dtype] = harness.network([op("BitCast", "x", "y", dtype=dtype)], dtype=dtype)
    for name, model in models.items():
        harness.save(folder / name, model)
    (folder / "double" / "labels.txt").write_text("ant\nbee\ncafé\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def server(repository):
    """Tests may add models to it, but leave those above as they are."""
    with harness.Server(repository, "--all-versions", "--grpc-port", 0) as running:
        yield running


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="session")
def task_server(task_folder):
    with harness.Server(task_folder) as running:
        yield running


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return write_chat_models(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def chat_server(chat_folder):
    with harness.Server(chat_folder) as running:
        yield running


@pytest.fixture(scope="session")
def oracle(task_server, task_folder):
    return Oracle(task_server, task_folder)
