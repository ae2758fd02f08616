import pytest

from tests.harness import Server
from tests.tabular.models import save_string_models


@pytest.fixture(scope="session")
def string_models(tmp_path_factory):
    return save_string_models(tmp_path_factory.mktemp("strings"))


@pytest.fixture(scope="session")
def string_server(string_models):
    with Server(string_models, "--grpc-port", 0, "--memory-budget", "256MiB") as running:
        yield running
