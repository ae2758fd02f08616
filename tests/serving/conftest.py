from tests.api.conftest import repository, server

__all__ = ["repository", "server"]
