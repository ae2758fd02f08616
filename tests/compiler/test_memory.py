import random
from itertools import combinations

from primserve.compiler.memory import ArenaPlanner
from primserve.graph.view import Buffer


def test_buffers_that_live_together_never_overlap():
    chooser = random.Random(0)
    for _ in range(200):
        buffers = [Buffer("arena", chooser.choice([0, 1, 64, 100, 5000])) for _ in range(12)]
        used = [chooser.sample(buffers[step : step + 4], 2) for step in range(10)]
        planner = ArenaPlanner(used)
        offsets, total = planner.plan(int)
        steps = {b: [i for i, each in enumerate(used) if b in each] for b in planner.slots}
        ranges = {b: (offsets[slot], offsets[slot] + b.size) for b, slot in planner.slots.items()}
        assert max(end for _, end in ranges.values()) <= total
        for a, b in combinations(ranges, 2):
            together = max(steps[a][0], steps[b][0]) <= min(steps[a][-1], steps[b][-1])
            assert not together or max(ranges[a][0], ranges[b][0]) >= min(
                ranges[a][1], ranges[b][1]
            )


def test_a_chain_needs_room_for_two():
    chain = [Buffer("arena", 640) for _ in range(20)]
    assert ArenaPlanner([chain[i : i + 2] for i in range(19)]).plan(int)[1] == 1280
