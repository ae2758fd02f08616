import re
from pathlib import Path

import numpy as np

import primserve
from docs.generate import page
from tests.support import assert_close

ROOT = Path(__file__).parents[1]


def example(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[
        1
    ]


def test_the_op_reference_is_current():
    assert (ROOT / "docs/ops.md").read_text() == page(), "run `make docs`"


def test_the_python_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example("python"))
    assert capsys.readouterr().out == "(2, 10)\n"


def test_the_network_example(tmp_path):
    (tmp_path / "model.json").write_text(example("json"))
    assert_close(primserve.load(tmp_path).run({"x": [[4, 1], [0, 1]]})["y"], [[1], [np.expm1(-1)]])
