"""The sources behind `Pipeline.map`, `.augment` and `.expand`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfdist.common.seeds import mix
from tfdist.data import examples as bulk
from tfdist.data.bad_files import BadFileError, MisuseError, reason_of
from tfdist.data.functions import ExampleFunction, UserFunction
from tfdist.data.permutation import Indices
from tfdist.data.source import Derived, Draws, Source, ancestors, no_draws


class Mapped(Derived):
    """A source that applies a user's function to each example of its parent."""

    def __init__(self, parent: Source, user: UserFunction) -> None:
        super().__init__(parent)
        self._user = user
        known_row, known = parent.first

        def try_on(rows: Indices) -> tuple[int, ExampleFunction]:
            sample = known if rows[0] == known_row else parent.load(rows, no_draws(1))
            with self._naming_the_function(rows, sample):
                return int(rows[0]), ExampleFunction(user, sample, self._adapt)

        row, self._function = parent.probe(try_on)
        self.first = row, self._function.result
        rows = np.linspace(parent.num_rows - 1, 0, 3, endpoint=False).astype(int)[:, None]
        with contextlib.suppress(Exception):  # Reading those rows in earnest will report it.
            self._function.take_turns_if_it_refills(parent.load(r, no_draws(1)) for r in rows)

    def _adapt(self, result: Any) -> Any:
        return result

    def over(self, parent: Source) -> Source:
        return type(self)(parent, self._user)

    def load(self, rows: Indices, draws: Draws) -> Any:
        return self._apply(self._function, rows, draws)

    def load_to_copy(self, rows: Indices, draws: Draws) -> Any:
        return self._apply(self._function.to_copy, rows, draws)

    def _apply(self, function: Callable[[Any, Any], Any], rows: Indices, draws: Draws) -> Any:
        examples = self.parent.load(rows, draws)
        with self._naming_the_function(rows, examples):
            return function(examples, self._seeds(rows, draws))

    def _seeds(self, rows: Indices, draws: Draws) -> np.ndarray | None:
        return None

    @contextlib.contextmanager
    def _naming_the_function(self, rows: Indices, examples: Any) -> Iterator[None]:
        """Keeps an error of the user's function from being taken for a damaged file."""
        try:
            yield
        except (BadFileError, MisuseError, MemoryError):
            raise
        except Exception as error:
            if len(rows) > 1 or (path := self.parent.file_of(int(rows[0]))) is None:
                raise
            method, reason = self._user.method, reason_of(error)
            loads = any(
                isinstance(c.flat[0], str | bytes) for c in bulk.present(examples) if c.size
            )
            if loads or (self.bad_files.limit and method == "map"):
                doubt = f"That error came from {method}'s fn, so check the function first."
                raise BadFileError(path, f"{reason} {doubt}") from error
            raise MisuseError(
                f"{method}'s fn failed on an example from {path}: {reason} The file itself was "
                "read without error, so correct the function."
            ) from error

    def labels(self) -> None:
        return None  # The function may have changed them.


class Augmented(Mapped):
    """A source that applies a user's function to each example, with a seed for its randomness."""

    def __init__(
        self,
        parent: Source,
        user: UserFunction,
        leaders: Callable[[Indices], Indices],
        in_evaluation: bool = False,
    ) -> None:
        """Rows for which `leaders` gives the same row get the same seed."""
        super().__init__(parent, user)
        self._leaders, self._in_evaluation = leaders, in_evaluation
        self.is_random = True
        self._depth = sum(isinstance(each, Augmented) for each in ancestors(parent))

    def over(self, parent: Source) -> Source:
        return Augmented(parent, self._user, self._leaders, self._in_evaluation)

    def without_augmentation(self) -> Source:
        if self._in_evaluation:
            return super().without_augmentation()
        return self.parent.without_augmentation()

    def _seeds(self, rows: Indices, draws: Draws) -> np.ndarray:
        keys = mix(draws, self.parent.identities(self._leaders(rows)), self._depth)
        seeds = mix(keys[:, None], np.arange(2)) >> np.uint64(33)
        return seeds.astype(np.int32)


class Expanded(Mapped):
    """A source in which a user's function turns each example of its parent into a group of rows."""

    def __init__(self, parent: Source, user: UserFunction) -> None:
        super().__init__(parent, user)
        row, result = self.first
        if self._listed:
            self.size = len(result)
        else:
            sizes = {column.shape[1] for column in bulk.present(result) if column.ndim > 1}
            self.size = sizes.pop() if len(sizes) == 1 else 0
        if not self.size or (not self._listed and isinstance(result, tuple) and len(result) > 3):
            shapes = bulk.each_leaf(lambda column: str(column.shape[1:]), result)
            raise ValueError(
                f"expand's fn returned the shapes {shapes}, which make no group. Return a list of "
                "examples, or one example whose arrays all have the group as their first axis."
            )
        self.num_rows *= self.size
        self.expansion *= self.size
        self.first = row * self.size, self._rows_of(result, np.zeros(1, int), np.zeros(1, int))

    def _adapt(self, result: Any) -> Any:
        self._listed = isinstance(result, list | Iterator)
        if isinstance(result, Iterator):  # It may yield one array again and again.
            result = list(map(bulk.copied, result))
        return tuple(result) if self._listed else _with_lists_stacked(result)

    def parent_rows(self, rows: Indices) -> Indices:
        return rows // self.size

    def identities(self, rows: Indices) -> NDArray[Any]:
        return mix(super().identities(rows), rows % self.size)

    def load(self, rows: Indices, draws: Draws) -> Any:
        parents, members = np.divmod(rows, self.size)
        is_new = np.r_[True, (parents[1:] != parents[:-1]) | (draws[1:] != draws[:-1])]
        groups = super().load(parents[is_new], draws[is_new])
        return self._rows_of(groups, np.cumsum(is_new) - 1, members)

    def load_to_copy(self, rows: Indices, draws: Draws) -> Any:
        return self.load(rows, draws)

    def _rows_of(self, groups: Any, which: Indices, members: Indices) -> Any:
        def pick(column: np.ndarray) -> Any:
            if bulk.is_ragged(column):
                self._check_sizes(*map(len, column))
                return bulk.stack([column[g][m] for g, m in zip(which, members, strict=True)])
            if column.ndim == 1:  # A single value, such as a label, goes with every member.
                return column[which]
            self._check_sizes(column.shape[1])
            return column[which, members]

        def interleave(*columns: np.ndarray) -> Any:
            return bulk.stack([columns[m][g] for g, m in zip(which, members, strict=True)])

        if not self._listed:
            return bulk.each_leaf(pick, groups)
        self._check_sizes(len(groups))
        return bulk.each_leaf(interleave, *groups)

    def _check_sizes(self, *sizes: int) -> None:
        if wrong := set(sizes) - {self.size}:
            raise MisuseError(
                f"expand's fn made {self.size} rows of one example, and {wrong.pop()} of another. "
                "Make equally many of each."
            )


def _with_lists_stacked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_lists_stacked(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return bulk.like(value, map(_with_lists_stacked, value))
    if isinstance(value, list):
        return tf.stack(value) if any(map(tf.is_tensor, value)) else np.stack(value)
    return value
