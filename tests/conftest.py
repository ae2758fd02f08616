import pytest

# Here, since tests in several folders import it.
pytest.register_assert_rewrite("tests.harness")
