import json
from pathlib import Path

import primserve

DIGITS = Path(__file__).parents[1] / "models" / "digits"


def test_the_sample_request_shows_a_two():
    request = json.loads((DIGITS / "request.json").read_text())
    probabilities = primserve.load(DIGITS).run(request["inputs"])["probabilities"]
    assert probabilities.argmax() == 2
    assert probabilities.max() > 0.99
