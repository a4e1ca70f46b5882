"""Fairness of the lease queue, and target resolution from a board's registration."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.rpc.tracker.pools import NoBoardError, Pools, Ticket
from autotune.rpc.tracker.targets import resolve_board_target
from loopwright_runtime import UserError
from loopwright_runtime.wire.wire_pb2 import Board
from tir.target import Target


def request_lease(pools, client):
    ticket = Ticket("k", client, client, lambda: None)
    pools.enqueue_ticket(ticket)
    return ticket


def make_pools(count):
    pools = Pools()
    return pools, [pools.add_board(Board(key="k")) for _ in range(count)]


def test_clients_are_served_round_robin_regardless_of_request_count():
    pools, (member,) = make_pools(1)
    for client in "aaaaaaaabc":
        request_lease(pools, client)
    order = ""
    for _ in range(7):
        order += member.ticket.client
        request_lease(pools, member.ticket.client)
        pools.release_ticket(member.ticket)
    assert order == "abcabca"


def test_boards_are_divided_evenly_among_clients():
    pools, members = make_pools(6)
    for client in "a" * 20 + "b" * 20 + "c" * 20:
        request_lease(pools, client)
    for member in members:
        pools.release_ticket(member.ticket)
    assert Counter(member.ticket.client for member in members) == {"a": 2, "b": 2, "c": 2}


STEPS = st.sampled_from(["ask", "ask", "release", "add", "remove"])


@given(st.lists(st.tuples(STEPS, st.integers(0, 9))))
def test_no_board_is_leased_twice_or_left_idle(steps):
    pools, members = make_pools(2)
    tickets = []
    for step, index in steps:
        if step == "add":
            members.append(pools.add_board(Board(key="k")))
        elif step == "release" and tickets:
            pools.release_ticket(tickets.pop(index % len(tickets)))
        elif step == "ask" and members:
            tickets.append(request_lease(pools, str(index % 3)))
        elif step == "remove" and members:
            lost = (member := members.pop(index % len(members))).ticket
            pools.remove_member(member)
            tickets = [ticket for ticket in tickets if members and ticket is not lost]
        leased = [ticket.member for ticket in tickets if ticket.member]
        assert len(set(leased)) == len(leased) == min(len(members), len(tickets))
        assert set(leased) <= set(members)
    if not members:
        with pytest.raises(NoBoardError):
            request_lease(pools, "late")


N1 = ["dotprod", "fullfp16", "neon"]


@pytest.mark.parametrize(
    ("report", "target"),
    [
        ({"cpu": "neoverse-n1", "features": N1}, "-mcpu=neoverse-n1"),
        ({"cpu": "neoverse-n1", "features": N1, "target": "llvm"}, "-mcpu=neoverse-n1"),
        ({"cpu": "cortex-a76", "features": N1[1:]}, "-mcpu=cortex-a76 -mattr=-dotprod"),
        ({"features": N1}, "-mtriple=aarch64 -mattr=+dotprod,+fullfp16"),
        ({"features": N1, "target": "llvm -mcpu=cortex-a53"}, "-mcpu=cortex-a53"),
    ],
)
def test_board_target_is_resolved_from_registration(report, target):
    assert resolve_board_target(Board(architecture="aarch64", **report)) == Target.parse(
        f"llvm {target}"
    )


@pytest.mark.parametrize(
    ("cpu", "message"), [("neoverse-v1", "requires bf16, i8mm"), ("haswell", "is for x86_64")]
)
def test_target_unsupported_by_board_is_rejected(cpu, message):
    with pytest.raises(UserError, match=message):
        resolve_board_target(Board(architecture="aarch64", features=N1, target=f"llvm -mcpu={cpu}"))
