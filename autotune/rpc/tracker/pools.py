"""Board allocation and lease queues, independent of the network layer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from loopwright_runtime import UserError
from loopwright_runtime.wire.wire_pb2 import Board

MAX_BOARDS = 4096
MAX_QUEUED_REQUESTS = 100_000  # requests in one key's queue


class NoBoardError(UserError):
    """No board is registered under a key."""


@dataclass(eq=False)
class Member:
    """A registered board."""

    board: Board
    ticket: Ticket | None = None
    last_client: str = ""


@dataclass(eq=False)
class Ticket:
    """A queued lease request, or a granted lease.

    `on_change` is called when it gains or loses a board.
    """

    key: str
    client: str
    user: str
    on_change: Callable[[], None]
    member: Member | None = None


@dataclass
class _Pool:
    members: list[Member] = field(default_factory=list)
    queues: dict[str, list[Ticket]] = field(default_factory=dict)  # by client, in round-robin order
    lease_counts: Counter[str] = field(default_factory=Counter)


class Pools:
    """Grants each free board to the waiting client with the fewest leases; ties go round-robin."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    def list_members(self, key: str = "") -> list[Member]:
        pools = [self._get_pool(key)] if key else self._pools.values()
        return [member for pool in pools for member in pool.members]

    def count_waiting_clients(self) -> dict[str, int]:
        """Return the number of waiting clients for each key."""
        return {key: len(pool.queues) for key, pool in self._pools.items()}

    def add_board(self, board: Board) -> Member:
        if sum(len(pool.members) for pool in self._pools.values()) >= MAX_BOARDS:
            raise UserError(f"the tracker has reached its limit of {MAX_BOARDS} boards")
        pool = self._pools.setdefault(board.key, _Pool())
        board_type = describe_board_type(board)
        if pool.members and (pool_type := describe_board_type(pool.members[0].board)) != board_type:
            raise UserError(
                f"the boards under the key {board.key!r} are {pool_type}, but the new board is "
                f"{board_type}: timings are not comparable, so register the board with another "
                "--key"
            )
        member = Member(board)
        pool.members.append(member)
        self._grant_leases(pool)
        return member

    def remove_member(self, member: Member) -> None:
        """Remove `member` and end its lease. Removing a pool's last board ends all its tickets."""
        pool = self._pools.get(member.board.key)
        if pool is None or member not in pool.members:
            return
        pool.members.remove(member)
        ended_tickets = [member.ticket] if member.ticket else []
        if not pool.members:
            del self._pools[member.board.key]
            ended_tickets += [ticket for queue in pool.queues.values() for ticket in queue]
        for ticket in ended_tickets:
            _detach_ticket(pool, ticket)
            ticket.on_change()

    def enqueue_ticket(self, ticket: Ticket) -> None:
        pool = self._get_pool(ticket.key)
        if sum(map(len, pool.queues.values())) >= MAX_QUEUED_REQUESTS:
            raise UserError(
                f"the queue for the key {ticket.key!r} is full ({MAX_QUEUED_REQUESTS} requests)"
            )
        pool.queues.setdefault(ticket.client, []).append(ticket)
        self._grant_leases(pool)

    def release_ticket(self, ticket: Ticket) -> None:
        """Release the board that `ticket` holds, or remove `ticket` from the queue."""
        pool = self._pools.get(ticket.key)
        if pool is None:
            return
        queue = pool.queues.get(ticket.client, [])
        if ticket in queue:
            queue.remove(ticket)
            if not queue:
                del pool.queues[ticket.client]
        elif ticket.member and ticket.client in pool.queues:
            # Move this client's other requests behind those that arrived during its lease.
            pool.queues[ticket.client] = pool.queues.pop(ticket.client)
        _detach_ticket(pool, ticket)
        self._grant_leases(pool)

    def _get_pool(self, key: str) -> _Pool:
        if key not in self._pools:
            keys = ", ".join(map(repr, sorted(self._pools)[:30]))
            raise NoBoardError(
                f"no board is registered under the key {key!r}. "
                + (f"The registered keys are {keys}" if keys else "No keys are registered")
                + ". Register a board with `python -m loopwright_runtime.board --key KEY`"
            )
        return self._pools[key]

    def _grant_leases(self, pool: _Pool) -> None:
        free_members = [member for member in pool.members if member.ticket is None]
        while free_members and pool.queues:
            client = min(pool.queues, key=pool.lease_counts.__getitem__)
            ticket, *remaining_tickets = pool.queues.pop(client)
            if remaining_tickets:
                pool.queues[client] = remaining_tickets
            # Prefer the client's previous board, which has its uploads cached.
            member = next(
                (candidate for candidate in free_members if candidate.last_client == client),
                free_members[0],
            )
            free_members.remove(member)
            member.ticket, member.last_client, ticket.member = ticket, client, member
            pool.lease_counts[client] += 1
            ticket.on_change()


def describe_board_type(board: Board) -> str:
    """Return the target and CPU ID of `board`, which must match for timings to be comparable."""
    return f'"{board.target}"' + (f" (CPU {board.cpu_id})" if board.cpu_id else "")


def _detach_ticket(pool: _Pool, ticket: Ticket) -> None:
    if ticket.member:
        ticket.member.ticket = None
        ticket.member = None
        pool.lease_counts -= Counter([ticket.client])
