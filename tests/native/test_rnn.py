"""Recurrent layers against PyTorch's cells and autograd."""

import numpy as np
import pytest
import torch

from primserve.native import Attributes, Engine, MemoryDesc, PrimitiveError, operations
from tests.support import assert_close

ENGINE = Engine()
DIRECTIONS = [
    "unidirectional_left2right",
    "unidirectional_right2left",
    "bidirectional_concat",
    "bidirectional_sum",
]
GATES = {"vanilla_rnn": 1, "vanilla_lstm": 4, "vanilla_gru": 3, "gru_linear_before_reset": 3}
CELLS = [("vanilla_rnn", f"eltwise_{f}") for f in ("relu", "tanh", "logistic")]
CELLS += [(cell, "eltwise_tanh") for cell in GATES if cell != "vanilla_rnn"]


def step(cell, activation, x, states, w, u, b):
    """PyTorch's own cell where it has one."""
    h = states[0]
    if cell == "vanilla_lstm":
        return torch.lstm_cell(x, states, w.flatten(1).T, u.flatten(1).T, b.flatten())
    if cell == "gru_linear_before_reset":
        w, u = (each[:, [1, 0, 2]].flatten(1).T for each in (w, u))
        state_bias = torch.cat([0 * b[0], 0 * b[1], b[3]])
        return [torch.gru_cell(x, h, w, u, b[[1, 0, 2]].flatten(), state_bias)]
    if cell == "vanilla_gru":
        z, r = (torch.sigmoid(x @ w[:, g] + h @ u[:, g] + b[g]) for g in (0, 1))
        return [z * h + (1 - z) * torch.tanh(x @ w[:, 2] + (r * h) @ u[:, 2] + b[2])]
    if activation == "eltwise_logistic":
        return [torch.sigmoid(x @ w[:, 0] + h @ u[:, 0] + b[0])]
    function = torch.rnn_relu_cell if activation == "eltwise_relu" else torch.rnn_tanh_cell
    return [function(x, h, w[:, 0].T, u[:, 0].T, b[0])]


def oracle(step, direction, src_layer, src_iter, weights_layer, weights_iter, bias):
    outputs, last = [], torch.zeros(*src_iter.shape[:4], bias.shape[3], dtype=torch.float64)
    for d in range(src_iter.shape[1]):
        sequence = list(src_layer)
        times = range(len(sequence))[:: -1 if d or direction.endswith("right2left") else 1]
        for layer in range(len(src_iter)):
            at = (layer, d)
            states = list(src_iter[at])
            for t in times:
                states = step(sequence[t], states, weights_layer[at], weights_iter[at], bias[at])
                sequence[t] = states[0]
            last[at] = torch.stack(list(states))
        outputs.append(torch.stack(sequence))
    return torch.cat(outputs, 2) if direction.endswith("concat") else sum(outputs), last


def random_inputs(random, cell, direction, *, layers, steps, batch, inputs, carried, hidden):
    gates, stacks = GATES[cell], (layers, 1 + direction.startswith("bi"))
    shapes = {
        "src_layer": (steps, batch, inputs),
        "src_iter": (*stacks, 1 + (gates == 4), batch, carried),
        "weights_layer": (*stacks, inputs, gates, hidden),
        "weights_iter": (*stacks, carried, gates, hidden),
        "bias": (*stacks, gates + cell.endswith("reset"), hidden),
    }
    return {name: random.uniform(-0.5, 0.5, shape).astype("f4") for name, shape in shapes.items()}


def random_problem(seed, cell, direction):
    random = np.random.default_rng([seed, GATES[cell], DIRECTIONS.index(direction)])
    layers, steps, batch, inputs, hidden = random.integers(1, [4, 5, 5, 20, 20]).tolist()
    inputs = inputs if layers == 1 else hidden
    sizes = {"layers": layers, "steps": steps, "batch": batch, "inputs": inputs}
    return random, random_inputs(random, cell, direction, **sizes, carried=hidden, hidden=hidden)


def described(arrays):
    return {name: MemoryDesc.of(array) for name, array in arrays.items()}


def check_both_passes(random, arrays, absent=(), **kinds):
    for name in set(absent) & set(arrays):
        arrays[name][...] = 0
    tensors = {n: torch.tensor(a, dtype=torch.float64).requires_grad_() for n, a in arrays.items()}

    def cell(*operands):
        return step(kinds["cell"], kinds.get("activation"), *operands)

    results = oracle(cell, kinds["direction"], **tensors)
    results = dict(zip(("dst_layer", "dst_iter"), results, strict=True))
    results, tensors = ({n: t for n, t in d.items() if n not in absent} for d in (results, tensors))
    given = {f"diff_{n}": random.standard_normal(y.shape, "f4") for n, y in results.items()}
    torch.autograd.backward(list(results.values()), [torch.tensor(a) for a in given.values()])
    data = {name: arrays[name] for name in tensors}
    data |= {name: np.empty(y.shape, "f4") for name, y in results.items()}
    gradients = {f"diff_{name}": np.empty_like(arrays[name]) for name in tensors}

    *_, inference = operations.rnn(ENGINE, **kinds, **described(data)).implementations()
    inference.execute(**data)
    assert_close(data["dst_layer"], results["dst_layer"].detach())
    forwards = operations.rnn(ENGINE, **kinds, **described(data), training=True)
    backwards = operations.rnn_backward(ENGINE, **kinds, **described(data | given | gradients))
    # In reverse, since any implementation must read the workspace of any other.
    pairs = zip(forwards.implementations(), [*backwards.implementations()][::-1], strict=False)
    for forward, backward in pairs:
        workspace = np.full(forward.argument("workspace").shape, np.nan, "f4")
        for name in results:
            data[name][...] = np.nan
        forward.execute(**data, workspace=workspace)
        for name, expected in results.items():
            assert_close(data[name], expected.detach())
        for array in gradients.values():
            array[...] = 1
        backward.execute(**data, **given, **gradients, workspace=workspace)
        for name, tensor in tensors.items():
            accumulates = not name.startswith("src")
            assert_close(gradients[f"diff_{name}"], tensor.grad + accumulates)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("cell", "activation"), CELLS)
def test_both_passes(cell, activation, direction, seed):
    random, arrays = random_problem(seed, cell, direction)
    absent = [name for name in ("src_iter", "bias", "dst_iter") if seed and random.integers(2)]
    kinds = {"cell": cell, "activation": activation, "direction": direction}
    check_both_passes(random, arrays, absent, **kinds)


@pytest.mark.parametrize("carried", [3, 40])
def test_one_step_may_come_from_a_state_of_another_width(carried):
    random, kinds = np.random.default_rng(0), {"cell": "vanilla_rnn", "direction": DIRECTIONS[2]}
    sizes = {"layers": 1, "steps": 1, "batch": 3, "inputs": 5, "carried": carried, "hidden": 9}
    check_both_passes(
        random, random_inputs(random, **kinds, **sizes), **kinds, activation="eltwise_logistic"
    )


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("state_type", "dst_type"), [("u1", "u1"), ("f4", "f4"), ("u1", "f4")])
def test_int8_lstm(state_type, dst_type, per_channel, direction):
    random, real = random_problem(per_channel, "vanilla_lstm", direction)
    scale, shift = 100, 127.25
    scales = random.uniform(150, 250, real["bias"].shape[2:] if per_channel else 1).astype("f4")
    attributes = Attributes(rnn_data=(scale, shift), rnn_weights_scales=scales.ravel().tolist())

    def code(values):
        return (values * scale + shift).round().clip(0, 255)

    def coded(values):
        return (code(values) - shift) / scale

    def cell(x, states, *weights):
        h, c = step("vanilla_lstm", None, x, [coded(states[0]), states[1]], *weights)
        return coded(h), c

    exact = {name: torch.tensor(array, dtype=torch.float64) for name, array in real.items()}
    arrays, weights = dict(real), ("weights_layer", "weights_iter")
    for name in ("src_layer", "src_iter")[: 1 + (state_type == "u1")]:
        arrays[name], exact[name] = code(exact[name]).numpy().astype("u1"), coded(exact[name])
    for name in weights:
        exact[name] = torch.tensor(np.rint(real[name] * scales) / scales, dtype=torch.float64)
    results = dict(zip(("dst_layer", "dst_iter"), oracle(cell, direction, **exact), strict=True))
    for (name, y), dtype in zip(results.items(), (dst_type, state_type), strict=True):
        arrays[name] = np.empty(y.shape, dtype)

    descs = described(arrays) | {name: MemoryDesc.named("s8", real[name].shape) for name in weights}
    kinds = {"cell": "vanilla_lstm", "direction": direction, "attributes": attributes}
    for primitive in operations.rnn(ENGINE, **kinds, **descs).implementations():
        for name in weights:
            layouts = {"src": MemoryDesc.of(real[name]), "dst": primitive.argument(name)}
            arrays[name] = np.empty(layouts["dst"].byte_size(ENGINE), "i1")
            reorder = operations.reorder(ENGINE, **layouts, attributes=attributes)
            reorder.execute(src=real[name], dst=arrays[name])
        primitive.execute(**arrays)
        for name, expected in results.items():
            assert_close(arrays[name], code(expected) if arrays[name].dtype == "u1" else expected)


def lstm_descs(steps=2, **changes):
    shapes = {
        "src_layer": (steps, 3, 5),
        "src_iter": (1, 1, 2, 3, 6),
        "weights_layer": (1, 1, 5, 4, 6),
        "weights_iter": (1, 1, 6, 4, 6),
        "dst_layer": (steps, 3, 6),
        "dst_iter": (1, 1, 2, 3, 6),
    }
    return {name: MemoryDesc.strided("f32", shape) for name, shape in (shapes | changes).items()}


def test_without_steps_the_states_pass_through():
    descs = lstm_descs(steps=0)
    best = operations.rnn(ENGINE, cell="vanilla_lstm", direction=DIRECTIONS[0], **descs)
    random = np.random.default_rng(0)
    for primitive in best.implementations():
        arrays = {name: random.standard_normal(desc.shape, "f4") for name, desc in descs.items()}
        primitive.execute(**arrays)
        np.testing.assert_array_equal(arrays["dst_iter"], arrays["src_iter"])


def test_packed_weights_do_not_depend_on_the_sequence():
    def chosen(steps):
        descs = lstm_descs(steps) | {"weights_iter": MemoryDesc.named("f32", (1, 1, 6, 4, 6))}
        primitive = operations.rnn(ENGINE, cell="vanilla_lstm", direction=DIRECTIONS[0], **descs)
        return primitive.argument("weights_iter")

    assert chosen(1) == chosen(500)
    assert "E" in chosen(1).layout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"src_layer": (2, 3)}, "src_layer needs three dimensions"),
        ({"src_layer": (2, 3, 7)}, "src_layer is 2x3x7.* needs 2x3x5"),
        ({"weights_iter": (1, 1, 6, 3, 6)}, "weights_iter is 1x1x6x3x6.* needs 1x1x6x4x6"),
        ({"weights_iter": (1, 1, 0, 4, 6)}, "none of them empty"),
        ({"bias": (1, 1, 5, 6)}, "bias is 1x1x5x6.* needs 1x1x4x6"),
        ({"dst_layer": (2, 3, 12)}, "dst_layer is 2x3x12.* needs 2x3x6"),
        ({"dst_iter": (1, 1, 1, 3, 6)}, "dst_iter is 1x1x1x3x6.* needs 1x1x2x3x6"),
        ({"src_iter": (1, 1, 2, 3, 7), "weights_iter": (1, 1, 7, 4, 6)}, "several steps"),
        (
            {"src_iter": (2, 1, 2, 3, 6), "weights_layer": (2, 1, 5, 4, 6)}
            | {"dst_iter": (2, 1, 2, 3, 6), "weights_iter": (2, 1, 6, 4, 6)},
            "several layers",
        ),
    ],
)
def test_bad_shapes_are_named(changes, message):
    descs = lstm_descs(**changes)
    with pytest.raises(PrimitiveError, match=message) as caught:
        operations.rnn(ENGINE, cell="vanilla_lstm", direction=DIRECTIONS[0], **descs)
    assert caught.value.status == "invalid_arguments"
