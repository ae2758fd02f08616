import pytest

from primserve.ledger import ledger

# Here, since tests in several folders import it.
pytest.register_assert_rewrite("tests.harness")


@pytest.fixture(autouse=True)
def _own_budget():
    """A server in the tests' own process sets the budget for all of it."""
    before = ledger.budget
    yield
    ledger.budget = before
