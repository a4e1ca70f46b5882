"""Derive the dependence tokens of a stream from the scratchpad elements that it accesses."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.access_log import AccessLog
from loopwright_runtime.vta.encoding import Instruction, Module, Opcode
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from loopwright_runtime.vta.timing import MAX_QUEUED_TOKENS

type Dependences = list[dict[int, int]]  # for each instruction, its last predecessor per module
type Tokens = dict[tuple[int, int], list[tuple[int, int]]]  # (pusher, popper) for each queue


class Access(NamedTuple):
    memory: MemoryType
    elements: Array | slice
    is_write: bool


def add_tokens(
    body: Sequence[Instruction], accesses: Sequence[Sequence[Access]], geometry: Geometry
) -> list[Instruction]:
    """Return `body` with the tokens that preserve its sequential meaning, and then FINISH.

    Each dependence points backward in the stream, so the result cannot deadlock.
    """
    logs = {memory: AccessLog(geometry.get_depth(memory)) for memory in MemoryType}
    dependences: Dependences = [{} for _ in body]
    for position, instruction in enumerate(body):
        for memory, elements, is_write in accesses[position]:
            for other, last in logs[memory].find_conflicts(instruction.module, elements, is_write):
                _add_dependence(dependences, position, other, last)
            logs[memory].record_access(instruction.module, elements, is_write, position)
    stream = [
        *body,
        Instruction(Opcode.STORE, memory_type=MemoryType.OUT),
        Instruction(Opcode.LOAD, memory_type=MemoryType.INP),
        Instruction(Opcode.LOAD, memory_type=MemoryType.UOP),
        Instruction(Opcode.FINISH),
    ]
    dependences += [{}, {}, {Module.STORE: len(body), Module.LOAD: len(body) + 1}, {}]
    while _limit_queued_tokens(tokens := _list_tokens(stream, dependences), dependences):
        pass
    for (source, destination), pairs in tokens.items():
        push, pop = ("push_next", "pop_prev") if source < destination else ("push_prev", "pop_next")
        for pusher, popper in pairs:
            stream[pusher] = stream[pusher]._replace(**{push: 1})
            stream[popper] = stream[popper]._replace(**{pop: 1})
    return stream


def _add_dependence(dependences: Dependences, position: int, module: int, predecessor: int) -> None:
    dependences[position][module] = max(dependences[position].get(module, -1), predecessor)


def _list_tokens(stream: Sequence[Instruction], dependences: Dependences) -> Tokens:
    """Return a token for each dependence that an earlier token does not imply."""
    tokens: Tokens = {}
    for position, predecessors in enumerate(dependences):
        for module, predecessor in predecessors.items():
            pairs = tokens.setdefault((module, stream[position].module), [])
            if predecessor > (pairs[-1][0] if pairs else -1):
                pairs.append((predecessor, position))
    return tokens


def _limit_queued_tokens(tokens: Tokens, dependences: Dependences) -> bool:
    """Add dependences where a queue could overflow at some timing. Return whether any was added."""
    for (source, destination), pairs in tokens.items():
        reverse = tokens.get((destination, source), [])
        next_unchecked = 0
        for count in range(MAX_QUEUED_TOKENS, len(pairs)):
            pusher, oldest_popper = pairs[count][0], pairs[count - MAX_QUEUED_TOKENS][1]
            known = bisect_right(reverse, pusher, key=lambda pair: pair[1])
            if count < next_unchecked or (known and reverse[known - 1][0] >= oldest_popper):
                continue
            popper = pairs[count - MAX_QUEUED_TOKENS // 2][1]
            if popper < pusher:  # The pusher waits until half of the queue has been popped.
                _add_dependence(dependences, pusher, destination, popper)
            else:  # One token replaces half of the queue.
                _add_dependence(dependences, popper, source, pusher)
            next_unchecked = count + MAX_QUEUED_TOKENS // 2
        if next_unchecked:
            return True
    return False
