"""Results that are worked out once for each object."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

Key = TypeVar("Key")
T = TypeVar("T")


def once_each(compute: Callable[[Key], T]) -> Callable[[Key], T]:
    """Compute once for each object, and keep the result as long as it lives."""
    results: WeakKeyDictionary[Key, T] = WeakKeyDictionary()

    @wraps(compute)
    def cached(key: Key) -> T:
        if key not in results:
            results[key] = compute(key)
        return results[key]

    return cached
