"""Fuses neighbouring layers whose tensors would overflow the cache into a depth-first chain.

A chain runs all its layers on one block of image rows before it starts the next block. Examples are
a MobileNet block, and a first convolution with its pooling.
"""

from collections import Counter

from primserve.graph import dims
from primserve.graph.lowering import Call
from primserve.graph.view import Buffer
from primserve.native import operations

# An intermediate tensor of this many bytes per image no longer fits the L2 caches of two threads.
_LARGE_TENSOR = 1024 * 1024

# Every block of rows reads all the weights again, so they must stay in L2.
_SMALL_WEIGHTS = 128 * 1024

# With more stages, the intermediate rows themselves outgrow the cache.
_MOST_STAGES = 3


def _continues(chain: list[Call], call: Call, uses: Counter[Buffer]) -> bool:
    between, stages = chain[-1].result, [*chain, call]
    if len(stages) > _MOST_STAGES or not all(stage.chainable for stage in stages):
        return False
    weights = [
        stage.arguments["weights"].buffer for stage in stages if "weights" in stage.arguments
    ]
    return (
        call.arguments["src"] == between
        and between.buffer.kind == "arena"
        and uses[between.buffer] == 2
        and dims.estimate(dims.product(between.shape[1:])) * 4 >= _LARGE_TENSOR
        and sum(dims.estimate(each.size) for each in weights) <= _SMALL_WEIGHTS
    )


def _joined(stages: list[Call]) -> Call:
    arguments = {"src": stages[0].arguments["src"], "dst": stages[-1].arguments["dst"]}
    for index, stage in enumerate(stages):
        for name, view in stage.arguments.items():
            if name not in ("src", "dst"):
                arguments[f"{index}/{name}"] = view
    flops = sum(stage.flops for stage in stages)
    return Call(
        stages[0].source, operations.chain, arguments, {}, flops=flops, stages=tuple(stages)
    )


def join_chains(calls: list[Call]) -> list[Call]:
    uses = Counter(view.buffer for call in calls for view in call.arguments.values())
    chains: list[list[Call]] = []
    for call in calls:
        if chains and _continues(chains[-1], call, uses):
            chains[-1].append(call)
        else:
            chains.append([call])
    return [_joined(chain) if len(chain) > 1 else chain[0] for chain in chains]
