"""Reorders straight-line code, so that independent chains of arithmetic advance side by side.

A processor looks only a few dozen instructions ahead for work. A sigmoid is a chain of twenty, so
one that is written after three others would not start until the first had ended.
"""

from heapq import heappop, heappush
from itertools import groupby

from stqla.codegen.kernel import Array, Instruction, Reg, Statement


def interleave(block: list[Statement], chains: int) -> list[Statement]:
    """The statements, with so many chains under way where they have that many.

    No load among them may read what a store among them writes, unless the store depends on it.
    """
    result: list[Statement] = []
    for is_straight, run in groupby(block, lambda each: isinstance(each, Instruction)):
        if is_straight:
            result += _reordered([each for each in run if isinstance(each, Instruction)], chains)
            continue
        for each in run:
            assert not isinstance(each, Instruction)
            each.body = interleave(each.body, chains)
            result.append(each)
    return result


def _reordered(run: list[Instruction], chains: int) -> list[Instruction]:
    """Takes the earliest instruction whose operands were made at least `chains` turns ago."""
    needs = _needs(run)
    # Loads and addresses wait until they are needed, since they would only take up registers.
    lazy: set[int] = set()
    for i, each in enumerate(run):
        is_address = each.result and each.result.type == "int" and not each.array
        if (each.op == "load" or is_address) and lazy.issuperset(needs[i]):
            lazy.add(i)
    users: list[list[int]] = [[] for _ in run]
    for i, needed in enumerate(needs):
        for j in needed:
            users[j].append(i)
    missing = [sum(j not in lazy for j in needed) for needed in needs]

    order: dict[int, Instruction] = {}

    def take(i: int) -> None:
        if i not in order:
            for j in needs[i]:
                take(j)
            order[i] = run[i]

    ready = [i for i in range(len(run)) if not missing[i] and i not in lazy]
    waiting: list[tuple[int, int]] = []  # each with the turn at which it is ready
    turn = 0
    while ready or waiting:
        turn = turn if ready else max(turn, waiting[0][0])
        while waiting and waiting[0][0] <= turn:
            heappush(ready, heappop(waiting)[1])
        take(i := heappop(ready))
        # Arrays become registers, and these comparisons merge with their selects into min and max.
        is_free = run[i].array is not None or run[i].op in ("lt", "gt")
        for user in users[i]:
            missing[user] -= 1
            if not missing[user]:
                heappush(waiting, (turn if is_free else turn + chains, user))
        turn += not is_free
    for i in range(len(run)):
        take(i)
    return list(order.values())


def _needs(run: list[Instruction]) -> list[list[int]]:
    """For each instruction, the earlier ones that it must follow."""
    last: dict[Reg | Array | None, int] = {}  # what made each result, or last set each array
    readers: dict[Array, list[int]] = {}  # of each array, since it was last set
    needs = []
    for i, each in enumerate(run):
        needed = [last[source] for source in (*each.args, each.array) if source in last]
        if each.array and each.op == "set":
            needed += readers.pop(each.array, [])
            last[each.array] = i
        elif each.array:
            readers.setdefault(each.array, []).append(i)
        if each.result:
            last[each.result] = i
        needs.append(list(dict.fromkeys(needed)))
    return needs
