"""What every input that makes its own batches provides."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tfdist.data.builders.arrays import as_arrays, as_keras_input
from tfdist.data.composites import Packed
from tfdist.data.examples import present
from tfdist.feeds.random_state import Generators

type Batch = Any  # NumPy arrays, in tuples and dicts.

PEEKED = 2  # As in Keras. Two batches show which lengths vary.


class Stream(abc.ABC):
    """A user's batches, with a position in the current pass over them.

    Attributes:
        name: What errors call it.
        first: Its first batches, which were read without moving the position.
        length: The batches in a pass, where that is known.
        generators: The random generators that reading it may draw from.
    """

    name: str
    first: list[Batch]
    length: int | None = None
    generators = Generators(())
    drawn_from: Collection[int] = ()  # Those of the generators that its first batches drew from.
    is_endless = False
    is_random = False  # Whether its rows are known to differ each time that they are read.
    is_sharded = False  # Whether it is known to be a part of other data.
    is_one_shot = False  # Whether it has only one pass.
    has_begun = False  # Whether an earlier call has read from that one pass.
    skips_freely = False  # Whether `skip` reads nothing.

    @abc.abstractmethod
    def read(self, most: int | None) -> Iterator[Batch]:
        """The next batches of this pass, up to `most`."""

    def skip(self, most: int | None) -> Iterator[object]:
        """Moves on as `read` does, but may be faster. With `most`, it yields once for each."""
        return self.read(most)

    @abc.abstractmethod
    def restart(self) -> None:
        """Ends this pass, so that the next read begins another."""

    @abc.abstractmethod
    def spare_pass(self) -> Iterator[Batch]:
        """A pass apart from those that train. It may change their order, or use up their rows."""

    def start_after(self, passes: int) -> None:  # noqa: B027
        """Makes the next pass differ from the first `passes`, where tfdist chooses the order."""

    def begin_epoch(self) -> None:  # noqa: B027
        """Runs before an epoch's first read."""

    def use(self, count: int) -> None:  # noqa: B027
        """Hears that this epoch's first `count` batches have been trained on. More may be read."""

    def end_epoch(self) -> None:  # noqa: B027
        """Runs after an epoch's last step."""

    def rewind(self, is_wanted: Callable[[list[Batch]], bool]) -> bool:
        """Goes back to where an earlier call began, if its first batches were the wanted ones."""
        return False

    def stored_arrays(self) -> list[Any]:
        """The arrays in memory that its rows are made from, where that is known."""
        return []


def as_batches(name: str, items: Iterable[Any], copy: bool) -> Iterator[Batch]:
    """Checks the user's batches, and leaves out empty ones. Python may refill an array: `copy`."""
    kinds: dict[str, type] = {}

    def alike(value: Any, where: str) -> Packed:
        kind = type(converted := as_keras_input(value, where))
        if kinds.setdefault(where, kind) is not kind:
            raise ValueError(
                f"{where} is a {kind.__name__}, after a {kinds[where].__name__}. Give all batches "
                "one shape and dtype, or pass a tf.data.Dataset whose spec leaves that length open."
            )
        return converted

    for item in items:
        item = tuple(item) if isinstance(item, list) else item
        batch = as_arrays(item, f"a batch of {name}", is_batch=True, copy=copy, irregular=alike)
        if len(present(batch)[0]):
            yield batch
