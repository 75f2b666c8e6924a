"""An immutable list that appends in constant time, so that a long run does not slow down."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Link(NamedTuple, Generic[T]):
    last: T
    rest: "Link[T] | None"


def linked(items: Iterable[T]) -> Link[T] | None:
    link = None
    for item in items:
        link = Link(item, link)
    return link


def unroll(link: Link[T] | None) -> tuple[T, ...]:
    items = []
    while link is not None:
        items.append(link.last)
        link = link.rest
    return tuple(reversed(items))
