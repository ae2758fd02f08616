"""Random cases of the ops that transform, sample or select. See `oracles`."""

import numpy as np
import torch
from torch.nn import functional

from tests.graph.oracles import Case, oracle


@oracle("CumProd")
def _cumulative_product(name, dice):
    x = dice.tensor(dice.shape())
    axis = dice.axis(x.ndim)
    return Case([x], {"axis": axis}, [x.cumprod(axis)])


@oracle("FFT")
def _fft(name, dice):
    x, inverse = dice.tensor([*dice.shape(0, 2), *dice.ints(1, 40, 1), 2]), dice.flip()
    y = (torch.fft.ifft if inverse else torch.fft.fft)(torch.view_as_complex(x))
    return Case([x], {"inverse": inverse}, [torch.view_as_real(y)])


@oracle("NonZero")
def _nonzero(name, dice):
    flags = dice.tensor(dice.ints(0, 30, 1)) > 0
    found = flags.nonzero().ravel()
    padded = functional.pad(found, (0, len(flags) - len(found)), value=-1)
    return Case([flags], {}, [padded, torch.tensor([len(found)])])


@oracle("NonMaxSuppression")
def _non_max_suppression(name, dice):
    """The boxes are whole cells of a grid, so counting cells gives their overlap."""
    count, most, centered = dice.pick(1, 9, 40), dice.pick(0, 3, 50), dice.flip()
    starts, sizes = (np.reshape(dice.ints(low, 4, 2 * count), (count, 2)) for low in (0, 1))
    cells = [
        {*map(tuple, np.argwhere(np.ones(size)) + at)}
        for at, size in zip(starts, sizes, strict=True)
    ]
    scores, kept = dice.ints(0, 8, count), []
    for index in sorted(range(count), key=lambda index: -scores[index]):
        is_apart = all(
            4 * len(cells[index] & cells[i]) <= len(cells[index] | cells[i]) for i in kept
        )
        kept += [index] * (is_apart and scores[index] > 1)
    boxes = np.hstack([starts + sizes / 2, sizes] if centered else [starts + sizes, starts])
    inputs = [
        torch.tensor(each, dtype=torch.double) for each in (boxes[None], [[scores]], [0.25, 1])
    ]
    expected = torch.tensor([[(kept + [-1] * most)[:most]]], dtype=torch.int64)
    return Case(inputs, {"max_boxes": most, "centered": centered}, [expected])


@oracle("GridSample")
def _grid_sample(name, dice):
    rank, corners = dice.pick(2, 3), dice.flip()
    mode = dice.pick("nearest", "linear", *["cubic"] * (rank == 2))
    padding = dice.pick("zero", "border", "reflection")
    x = dice.tensor(dice.ints(1, 5, 2 + rank))
    grid = torch.tensor(dice.random.uniform(-2, 2, [len(x), *dice.ints(1, 4, rank), rank]))
    grid = grid.float().double()
    theirs = mode if mode == "nearest" else f"bi{mode}", padding.replace("zero", "zeros")
    y = functional.grid_sample(x, grid, *theirs, align_corners=corners)
    return Case([x, grid], {"mode": mode, "padding": padding, "align_corners": corners}, [y], 1)


@oracle("RoiPool")
def _roi_pool(name, dice):
    """For a region of whole pixels, whose bins are whole too, both are plain pooling."""
    x, (height, width, side) = dice.tensor([2, 3, 12, 12]), dice.ints(1, 3, 3)
    (image,), (left, top), takes_max = dice.ints(0, 1, 1), dice.ints(0, 3, 2), dice.flip()
    right, bottom = left + width * side, top + height * side
    pool = functional.max_pool2d if takes_max else functional.avg_pool2d
    y = pool(x[image, None, :, top:bottom, left:right], side)
    region = 2 * torch.tensor([[left, top, right - takes_max, bottom - takes_max]]).double()
    attrs = {"height": height, "width": width, "spatial_scale": 0.5}
    attrs["mode"] = "pool_max" if takes_max else "align_avg"
    return Case([x, region, torch.tensor([image])], attrs, [y], 1)
