"""Checks what the shards of an input really yield in one epoch."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.common.arguments import whole_number
from tfdist.data import examples as bulk
from tfdist.data.bad_files import some_of
from tfdist.data.builders.arrays import as_arrays
from tfdist.data.ids import number_ids
from tfdist.data.order import share_out
from tfdist.data.pipeline import Pipeline
from tfdist.data.subsets import per_row

# One shard's slice of one batch: the shard, and each row's name and group.
type Slice = tuple[int, list[Hashable], list[Hashable] | None]


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `audit` found. Print it for a report. A finding of None could not be checked.

    Attributes:
        rows: The number of rows that were read.
        steps: The number of steps of each shard.
        repeated: The number of rows that came more often than they should.
        lost: The number of expected rows that did not come.
        torn: The number of groups that did not stay whole.
        examples: A few cases of each finding, under "repeated", "lost" and "torn".
    """

    rows: int
    steps: list[int]
    repeated: int
    lost: int | None
    torn: int | None
    examples: dict[str, list[str]]

    @property
    def unequal_steps(self) -> bool:
        """Whether some shards have more steps than others."""
        return len(set(self.steps)) > 1

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not (self.repeated or self.lost or self.torn or self.unequal_steps)

    def __str__(self) -> str:
        def line(title: str, name: str, missing: str = "") -> str:
            count, some = getattr(self, name), self.examples.get(name)
            found = f"not checked (pass {missing})" if count is None else str(count)
            return f"  {title}: {found}" + (f", such as {some_of(some)}" if some else "")

        steps = f"unequal, {self.steps}" if self.unequal_steps else f"{self.steps[0]} on each shard"
        return "\n".join(
            [
                f"{self.rows} rows on {len(self.steps)} shard(s): {'no ' * self.ok}faults found",
                line("rows repeated", "repeated"),
                line("rows lost", "lost", "expected"),
                line("groups torn", "torn", "groups"),
                f"  steps: {steps}",
            ]
        )


def audit(
    data: Any,
    num_shards: int = 2,
    *,
    expected: Any = None,
    groups: Any = None,
    key: Callable[[Any], Any] | None = None,
    epoch: int = 0,
) -> Audit:
    """Checks an epoch for rows that are lost or repeated, torn groups and unequal steps.

    Args:
        data: A `Pipeline`, a dataset of global batches, a list with a dataset for each shard, or a
            function `(shard, num_shards)` that makes one. Global batches are divided as a strategy
            would divide them.
        num_shards: The number of shards that read the data.
        expected: What an epoch should hold, as a number of rows, arrays or a dataset. For a
            function, it is by default what that yields as the only shard.
        groups: A run length, an id for each expected row, or a function from a batch to its rows'
            ids. For a pipeline it is by default its own groups, and may be given as `by` is in
            `split`.
        key: A function from a batch to an id for each row. By default, rows are told apart by their
            content.
        epoch: Which epoch of a pipeline to check.

    Returns:
        An `Audit`. Print it, or check its `ok`.
    """
    num_shards = whole_number("num_shards", num_shards)
    if isinstance(data, Pipeline):
        return _audit_pipeline(data, num_shards, groups, whole_number("epoch", epoch, minimum=0))
    if callable(data):
        expected = data(0, 1) if expected is None else expected
        data = [data(shard, num_shards) for shard in range(num_shards)]
    names = None
    if expected is not None and not isinstance(expected, numbers.Integral):
        batches = _batches(expected) if _is_stream(expected) else [as_arrays(expected, "expected")]
        names = [name for batch in batches for name in _names(batch, key)]
    group_of = None if groups is None or callable(groups) else _group_table(groups, names)

    def as_slice(shard: int, batch: Any) -> Slice:
        rows = _names(batch, key)
        if callable(groups):
            return shard, rows, np.asarray(groups(batch)).ravel().tolist()
        return shard, rows, None if group_of is None else [group_of.get(r, r) for r in rows]

    if _is_stream(data):
        slices = (s for batch in _batches(data) for s in _divided(as_slice(0, batch), num_shards))
    elif isinstance(data, list | tuple) and data and all(map(_is_stream, data)):
        num_shards = len(data)
        slices = (as_slice(shard, b) for shard, each in enumerate(data) for b in _batches(each))
    else:
        raise TypeError(
            f"data is a {type(data).__name__}. Pass a Pipeline, a batched dataset, a list of "
            "those, or a function of (shard, num_shards)."
        )
    return _report(slices, num_shards, expected if names is None else names, groups is not None)


def _audit_pipeline(pipeline: Pipeline, num_shards: int, groups: Any, epoch: int) -> Audit:
    """Audits a pipeline without reading a row. A file listed twice counts as a repeated row."""
    source, rows = pipeline.source, np.arange(pipeline.num_rows)
    ids = pipeline.order.leaders(rows)
    if groups is not None:
        ids = rows // groups if isinstance(groups, int) else np.asarray(per_row(source, groups))
        number_ids(ids, len(rows), "groups")
    names = source.row_names(rows)

    def slices() -> Iterator[Slice]:
        for steps in pipeline.steps(epoch, 0, pipeline.steps_per_epoch):
            spans = list(itertools.pairwise(share_out(steps.edges, num_shards)))
            for batch, (shard, (start, stop)) in itertools.product(steps.rows, enumerate(spans)):
                yield shard, names[batch[start:stop]].tolist(), ids[batch[start:stop]].tolist()

    return _report(slices(), num_shards, list(dict.fromkeys(names.tolist())), True)


def _report(
    slices: Iterable[Slice],
    num_shards: int,
    expected: list[Hashable] | int | None,
    has_groups: bool,
) -> Audit:
    steps = [0] * num_shards
    seen: collections.Counter[Hashable] = collections.Counter()
    runs: dict[Hashable, list[list[Hashable]]] = collections.defaultdict(list)
    for shard, names, groups in slices:
        steps[shard] += 1
        seen.update(names)
        pairs = zip(groups or (), names, strict=False)
        for group, members in itertools.groupby(pairs, lambda pair: pair[0]):
            runs[group].append([name for _, name in members])
    wanted = collections.Counter(expected if isinstance(expected, list) else list(seen))
    repeated, missing = seen - wanted, wanted - seen
    lost = None if expected is None else missing.total()
    if isinstance(expected, numbers.Integral):
        lost = max(int(expected) - len(seen), 0)
    # A group that comes whole twice is repeated, but not torn.
    torn = [
        group
        for group, found in runs.items()
        if any(len(set(run)) < len(set(itertools.chain(*found))) for run in found)
    ]
    findings = {"repeated": repeated, "lost": missing, "torn": torn}
    examples = {
        kind: list(map(_shown, itertools.islice(found, 5))) for kind, found in findings.items()
    }
    return Audit(
        seen.total(), steps, repeated.total(), lost, len(torn) if has_groups else None, examples
    )


def _divided(whole: Slice, num_shards: int) -> Iterator[Slice]:
    _, names, groups = whole
    share = -(-len(names) // num_shards)
    for shard in range(num_shards):
        part = slice(shard * share, (shard + 1) * share)
        yield shard, names[part], groups and groups[part]


def _is_stream(data: Any) -> bool:
    return isinstance(data, tf.data.Dataset | Iterator | keras.utils.PyDataset)


def _batches(data: Any) -> Iterator[Any]:
    if isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends. Pass one epoch of it, with `.take(steps)`.")
    if isinstance(data, keras.utils.PyDataset):
        data = map(data.__getitem__, range(len(data)))
    return (as_arrays(batch, "a batch of data", is_batch=True) for batch in data)


def _names(batch: Any, key: Callable[[Any], Any] | None) -> list[Hashable]:
    columns = [
        bulk.delivered(np.asarray(c)) for c in ([key(batch)] if key else bulk.present(batch))
    ]
    if len(columns) == 1 and columns[0].ndim == 1 and columns[0].dtype != object:
        return list(columns[0].tolist())
    if key and len(columns) == 1 and columns[0].ndim == 1:
        return list(map(tf.compat.as_bytes, columns[0]))
    return list(map(_Digest.of, zip(*(map(_content, column) for column in columns), strict=True)))


def _content(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return tf.compat.as_bytes(value)
    if value.dtype == object:
        return b"\0".join(map(_content, value.ravel()))
    if value.dtype in (np.int64, np.uint64) and (abs(value) > 2**53).any():
        return bytes(value.tobytes())  # Floats would take neighbouring ids for one.
    # The same numbers count as the same, whatever dtype a dataset has given them.
    return bytes(np.asarray(value, np.float64).tobytes())


class _Digest(bytes):
    """A hash of a row's content, which names a row that has no id."""

    @classmethod
    def of(cls, parts: Iterable[bytes]) -> _Digest:
        return cls(hashlib.blake2b(b"\0".join(parts), digest_size=12).digest())


def _shown(name: Hashable) -> str:
    return f"content {name.hex()[:8]}" if isinstance(name, _Digest) else repr(name)


def _group_table(groups: Any, names: list[Hashable] | None) -> dict[Hashable, Hashable]:
    if names is None:
        raise ValueError(
            "groups counts the rows of `expected`, which holds none. Pass the arrays or an "
            "unshuffled dataset as expected, or a function from a batch to its ids as groups."
        )
    if isinstance(groups, numbers.Integral):
        groups = np.arange(len(names)) // whole_number("groups", groups)
    number_ids(groups, len(names), "groups")
    table: dict[Hashable, Hashable] = {}
    for name, group in zip(names, np.asarray(groups).tolist(), strict=True):
        if table.setdefault(name, group) != group:
            raise ValueError(
                f"Groups {table[name]!r} and {group!r} hold rows of equal content, which cannot be "
                "told apart. Pass key, or a function from a batch to its ids as groups."
            )
    return table
