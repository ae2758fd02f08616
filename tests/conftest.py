"""Splits the tests into the light suite of `make test` and the heavy one that `make test-all` adds.

A test is heavy if its file imports one of HEAVY_PACKAGES, even through other files of this folder.
One that needs such a package in another way has the marker `heavy`.
"""

import ast
from functools import cache
from pathlib import Path

import pytest

from primserve.ledger import ledger

# Here, since tests in several folders import it.
pytest.register_assert_rewrite("tests.harness")

ROOT = Path(__file__).parents[1]
# What only the `test-all` extra installs, by import name.
HEAVY_PACKAGES = {"kserve", "kubernetes_validate", "playwright", "sklearn", "torch", "tritonclient"}
HEAVY_PACKAGES |= {"cohere", "langchain_openai", "openai", "transformers"}
HEAVY_PACKAGES |= {"lightgbm", "onnxmltools", "pandas", "skl2onnx", "xgboost"}


def _imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
            yield from (f"{node.module}.{each.name}" for each in node.names)


@cache
def _imports_a_heavy_package(path):
    files = [path]
    for file in files:
        for name in _imported_names(file):
            package, module = name.partition(".")[0], ROOT / f"{name.replace('.', '/')}.py"
            if package in HEAVY_PACKAGES:
                return True
            if package == "tests" and module.exists() and module not in files:
                files.append(module)
    return False


def pytest_addoption(parser):
    parser.addoption("--suite", choices=["light", "heavy"], help="run only that part of the tests")
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_ignore_collect(collection_path, config):
    # The light suite cannot even import these files.
    light = config.getoption("suite") == "light"
    if light and collection_path.match("test_*.py") and _imports_a_heavy_package(collection_path):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    def suite_of(item):
        heavy = item.get_closest_marker("heavy") or _imports_a_heavy_package(item.path)
        return "heavy" if heavy else "light"

    if suite := config.getoption("suite"):
        items[:] = [item for item in items if suite_of(item) == suite]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("no_skips") and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, which --no-skips forbids.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _own_budget():
    """A server in the tests' own process sets the budget for all of it."""
    before = ledger.budget
    yield
    ledger.budget = before
