"""Fourier transforms, windows, the mel filter bank, and the options of recurrent layers."""

import itertools

import numpy as np
import pytest

import primserve
from tests.support import OnnxBuilder, assert_close, check_onnx, normal, run_onnx


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_pairs(z):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1)


TRANSFORMS = {
    np.fft.fft: ({}, (1, 2)),
    np.fft.ifft: ({"inverse": 1}, (1, 2)),
    np.fft.rfft: ({"onesided": 1}, (1,)),
    np.fft.irfft: ({"inverse": 1, "onesided": 1}, (2,)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_dft_of_a_fixed_length(tmp_path, transform):
    attributes, parts = TRANSFORMS[transform]
    for length, count in itertools.product([1, 6, 15, 800], parts):
        x = normal(2, 7, 3, count)
        b = OnnxBuilder(20)
        y = b.DFT(b.input("x", "n", 7, 3, count), length, 1, **attributes)
        (found,) = primserve.load(b.save(tmp_path, y)).run({"x": x}).values()
        assert_close(found, as_pairs(transform(as_complex(x), length, 1)), 1e-6)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_dft_of_a_free_length(tmp_path, transform):
    """The longest would need 80 GB as a matrix."""
    attributes, parts = TRANSFORMS[transform]
    b = OnnxBuilder(17)
    y = b.DFT(b.input("x", "n", "length", parts[-1]), **attributes)
    model = primserve.load(b.save(tmp_path, y))
    for batch, length in ((0, 4), (3, 2), (2, 9), (2, 64), (1, 100_003)):
        x = normal(batch, length, parts[-1])
        (found,) = model.run({"x": x}).values()
        assert_close(found, as_pairs(transform(as_complex(x))), 1e-6)


@pytest.mark.parametrize(("length", "step"), [(20, 5), (400, 160), (1024, 256), (801, 900)])
def test_stft(tmp_path, length, step):
    x, window = normal(2, 3000, 1), normal(length)
    found = run_onnx(tmp_path, lambda b, x: b.STFT(x, step, window), x=x)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]
    assert_close(found, as_pairs(np.fft.rfft(frames * window)), 2e-6)
    # A rounding error here would flip a phase between pi and -pi.
    assert not found[:, :, 0, 1].any()


def test_a_signal_shorter_than_a_frame_is_refused(tmp_path):
    with pytest.raises(primserve.InputError, match="length of the signal"):
        run_onnx(tmp_path, lambda b, x: b.STFT(x, 2, "", 16), x=normal(1, 15, 1))


@pytest.mark.parametrize("operator", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(tmp_path, operator, periodic):
    def windows(b, size):
        return [getattr(b, operator)(each, periodic=periodic) for each in (size, 400)]

    check_onnx(tmp_path, windows, size=np.array(9))


@pytest.mark.parametrize(
    "settings",
    [
        (80, 400, 16000, 0.0, 8000.0),
        (128, 2048, 44100, 20.0, 20000.0),
        (40, 64, 8000, 125.0, 3800.0),
    ],
)
def test_mel_filter_bank(tmp_path, settings):
    check_onnx(tmp_path, lambda b: b.MelWeightMatrix(*settings), tolerance=1e-6)


HARD_LSTM = {"activations": ["HardSigmoid", "Tanh", "Tanh"]}
OPTIONS = [
    ("LSTM", {}),
    ("LSTM", {"peepholes": True}),
    ("LSTM", {"clip": 0.4, "peepholes": True}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", HARD_LSTM | {"activation_alpha": [0.25], "activation_beta": [0.4]}),
    ("LSTM", {"activations": ["Sigmoid", "Relu", "Softsign"]}),
    ("GRU", {}),
    ("GRU", {"clip": 0.4}),
    ("GRU", {"activations": ["HardSigmoid", "Elu"], "linear_before_reset": 1}),
    ("RNN", {"clip": 0.4}),
    ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.1]}),
]


@pytest.mark.parametrize(("operator", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_recurrent_options(tmp_path, operator, options, direction):
    count, units, rows = (
        1 + (direction != "forward"),
        6,
        6 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator],
    )
    attributes = {k: v * count if isinstance(v, list) else v for k, v in options.items()}
    peepholes = ["", normal(count, 3 * units)] if attributes.pop("peepholes", False) else []

    def layer(b, x, h, lengths=""):
        weights = (
            b.weight(count, rows, 3) * 3,
            b.weight(count, rows, units) * 3,
            b.weight(count, 2 * rows),
        )
        attributes.update(direction=direction, hidden_size=units, outputs=2 + (operator == "LSTM"))
        return getattr(b, operator)(x, *weights, lengths, h, *peepholes, **attributes)

    inputs = {"x": normal(5, 4, 3), "h": normal(count, 4, units)}
    lengths = {"lengths": np.int32([5, 2, 0, 1])} if direction != "forward" else {}
    check_onnx(tmp_path, layer, **inputs, **lengths)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_sequence_length_out_of_range_is_refused(tmp_path, length):
    def layer(b, x, lengths):
        return b.RNN(x, b.weight(1, 2, 5), b.weight(1, 2, 2), "", lengths, hidden_size=2)

    with pytest.raises(primserve.InputError, match="outside"):
        run_onnx(tmp_path, layer, x=normal(3, 1, 5), lengths=np.int32([length]))
