"""The manual is current, its links lead somewhere, and its examples run."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import primserve
from docs.chart import chart
from docs.generate import page
from tests.architectures import transformer
from tests.harness import Server
from tests.support import assert_close

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
BLOCK = re.compile(r"(?:<!-- needs (.*) -->\n+ *)?```(\w*)\n((?s:.*?))```")

# A comment before an example may name one of these. CI has none of them.
LACKING = {"a download", "Docker", "a cluster"}
LACKING |= set() if platform.machine() == "x86_64" else {"x86-64"}

# A server is started on a free port of loopback, asked whether it is ready, and stopped.
PRELUDE = """
curl() { command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }
primserve() {
  [[ $1 == serve ]] || { command primserve "$@"; return; }
  python -c 'import sys, tests.test_docs as t; t.start(*sys.argv[2:])' "$@"
}
"""


def start(*arguments):
    ports = ("--port", 0, *(("--grpc-port", 0) if "--grpc-port" in arguments else ()))
    with Server(*arguments, "--host", "127.0.0.1", *ports) as server:
        server.http.get("/v2/health/ready").raise_for_status()


def examples(name):
    found = BLOCK.findall((ROOT / name).read_text())
    assert {needs for needs, _, _ in found} <= {"", "x86-64", *LACKING}
    return [
        (language, code)
        for needs, language, code in found
        if needs not in LACKING and language not in ("", "text", "yaml")
    ]


def run(*command):
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    done = subprocess.run(
        command, env=os.environ | paths | {"KEY": "key"}, capture_output=True, timeout=120
    )
    assert done.returncode == 0, f"{command[-1]}\n{(done.stdout + done.stderr).decode()}"
    return done.stdout.decode()


def run_python(code):
    """A comment after a `print` is what it prints."""
    printed = run(sys.executable, "-c", code).splitlines()
    for line in re.findall(r"^print\(.*  # (.*)", code, re.MULTILINE):
        assert line in printed


def run_sh(code):
    return run("bash", "-euo", "pipefail", "-c", PRELUDE + code)


def run_console(code):
    """Each command is followed by the reply of an inference."""
    for command, shown in re.findall(r"^\$ (.*)\n(.*)", code, re.MULTILINE):
        found, expected = (json.loads(text)["outputs"] for text in (run_sh(command), shown))
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert_close(np.float64(found[name]), values)


def run_json(code):
    """A network is left as model.json, for the examples after it."""
    if "format" in json.loads(code):
        Path("model.json").write_text(code)
        model = primserve.load("model.json")
        model.run(model.sample_inputs())


def marks(name):
    return [pytest.mark.heavy] if any("tritonclient" in code for _, code in examples(name)) else []


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in PAGES if examples(n)])
def test_the_examples_run(name, tmp_path, monkeypatch):
    """In order, in a folder with the bundled models and a model.onnx of the reader's own."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "models", "models")
    assert transformer(tmp_path).name == "model.onnx"
    runners = {"python": run_python, "sh": run_sh, "console": run_console, "json": run_json}
    with Server("models") as server:
        for language, code in examples(name):
            runners[language](re.sub(r"(localhost|127\.0\.0\.1):8000", server.address, code))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    text = BLOCK.sub("", (ROOT / name).read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / name).parent / file if file else ROOT / name
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == PAGES[1:]


@pytest.mark.parametrize(("name", "generate"), [("ops.md", page), ("speed.svg", chart)])
def test_what_is_generated_is_current(name, generate):
    assert (ROOT / "docs" / name).read_text() == generate(), "run `make docs`"
