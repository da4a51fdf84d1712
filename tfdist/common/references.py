"""Finds what a user's function or object refers to, and copies such objects."""

from __future__ import annotations

import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_ENDS = int, float, str, bytes, types.ModuleType, types.FrameType, types.CodeType


def referenced_by(subject: Any, depth: int = 3) -> list[Any]:
    """Lists the attributes, arguments and variables that `subject` refers to, in a fixed order.

    Functions among them that are of the same module are followed too, up to `depth` levels.
    """
    if isinstance(subject, functools.partial):
        return [*subject.args, *subject.keywords.values(), *referenced_by(subject.func, depth)]
    if (owner := getattr(subject, "__self__", None)) is not None:  # A method.
        function = getattr(subject, "__func__", None)
        return [owner, *referenced_by(owner, depth), *referenced_by(function, depth)]
    if not inspect.isfunction(subject):
        return list(getattr(subject, "__dict__", {}).values())
    try:
        names = inspect.getclosurevars(subject)
    except ValueError:  # A variable of its closure has no value yet.
        return []
    named = {**names.globals, **names.nonlocals}
    values = [*(named[name] for name in sorted(named)), *(subject.__defaults__ or ())]
    helpers = [v for v in values if inspect.isfunction(v) and v.__module__ == subject.__module__]
    return values + [v for each in helpers if depth for v in referenced_by(each, depth - 1)]


def reachable(roots: Iterable[Any], is_dead_end: Callable[[Any], bool]) -> Iterator[Any]:
    """Yields all that code can get at from `roots`, at any depth, without passing a dead end.

    Of a module's globals, only those count that a function names.
    """
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, _ENDS) or is_dead_end(each):
            continue
        seen[id(each)] = each
        yield each
        if inspect.isfunction(each):
            waiting += referenced_by(each, depth=0)
        elif isinstance(each, type):
            waiting += [*vars(each).values(), *each.__bases__]
        else:
            waiting += gc.get_referents(each)


def shallow_copy(original: Any, **changes: Any) -> Any:
    """Copies `original` but not the objects it refers to, and sets the attributes in `changes`."""
    # `copy.copy` would save and reload a Keras object, and `setattr` would track what it is given.
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin
