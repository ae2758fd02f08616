"""The example that trains the bundled classifier."""

import runpy
import shutil

import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import primserve
from tests.support import DIGITS


@pytest.mark.parametrize("retrained", [False, True])
def test_the_classifier_gets_97_in_100_held_out_digits_right(tmp_path, retrained):
    if retrained:
        shutil.copy(DIGITS / "model.json", tmp_path)
        runpy.run_path(DIGITS / "train.py")["main"](tmp_path)
    digits = load_digits()
    # The quarter that the script holds out.
    _, images, _, labels = train_test_split(digits.images, digits.target, random_state=0)
    outputs = primserve.load(tmp_path if retrained else DIGITS).run({"image": images[:, None]})
    assert (outputs["probabilities"].argmax(1) == labels).mean() >= 0.97
