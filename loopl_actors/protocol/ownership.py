"""What a replica asks of a store that it shares. `storage/postgres/ownership.py` has the SQL.

A replica is known by the address of its channel.
"""

import math

import msgspec

from loopl_actors.protocol.queries import Query, Reply, SlowQuery

# The owner of a conversation that has been handed over. Like a dead one, it is never alive.
NOBODY = ""


class Change(Query[Reply], frozen=True):
    """A query that may write, and is safe to repeat."""


class Claim(Change[str], frozen=True):
    """Become a conversation's owner, unless a live replica has one of its family.

    The reply is the owner. `parent` is for a sub-agent's conversation, which may not be stored yet.
    With `only_if_ours`, it is `NOBODY` unless the replica has one of the family already.
    """

    conversation: str
    replica: str
    parent: str | None = None
    only_if_ours: bool = False


class Release(Change[None], frozen=True):
    """Give up a conversation, or with None all. With `hand_over`, its runs are to be taken over."""

    conversation: str | None
    replica: str
    hand_over: bool


class FindLost(Query[tuple[str, ...]], frozen=True):
    """Those of `conversations` that the replica does not own."""

    conversations: tuple[str, ...]
    replica: str


class FindReplicas(Query[frozenset[str]], frozen=True):
    """The addresses of the replicas that are alive."""


class FindErased(SlowQuery[tuple[str, ...]], frozen=True):
    """The conversations in `runs` that the store lacks, or that lack the run given for them."""

    runs: dict[str, str | None]


class Membership(msgspec.Struct, frozen=True):
    """`live` has each live replica, and whether it takes over. `dead` are owners that are gone.

    A replica has `rejoined` if it is new, or if another has taken a conversation from it.
    """

    live: dict[str, bool] = {}
    dead: frozenset[str] = frozenset()
    rejoined: bool = False
    next_tick: float = math.inf


class Poll(Change[Membership], frozen=True):
    """Enter a replica in the list of them, and read that list."""

    replica: str
    takes_over: bool


class FindAbandoned(Query[tuple[str, ...]], frozen=True):
    """Up to `limit` conversations of these `dead` owners, by name, from the one `after` this.

    They are either those that are `parked`, or those that are not.
    """

    dead: frozenset[str]
    parked: bool
    after: str
    limit: int


class CountDormant(SlowQuery[int], frozen=True):
    """How many runs have no live owner, and how many schedules no live replica would tick."""

    replica: str
    takes_over: bool
