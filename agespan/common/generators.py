"""Iterate over a generator without losing its return value."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, cast


def consume_generator[Item](items: Iterator[Item], consume: Callable[[Iterator[Item]], None]) -> Any:
    """Pass `items` to `consume`, which must exhaust them, and return the generator's return value."""
    result = None

    def capture_result() -> Iterator[Item]:
        nonlocal result
        result = yield from cast(Generator[Item, None, Any], items)

    consume(capture_result())
    return result


def check_each_item[Item](items: Iterator[Item], check: Callable[[], None]) -> Generator[Item, None, Any]:
    """Call `check` before yielding each item, and return the generator's return value."""
    while True:
        try:
            item = next(items)
        except StopIteration as stop:
            return stop.value
        check()
        yield item
