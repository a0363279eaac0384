"""Group items by a key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` grouped by `key(item)`. Groups and their members keep the order of `items`."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
