"""The labels of a whole source, for weighing, balancing and stratifying."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from tfdist.common.log import log
from tfdist.data.examples import is_ragged, restructure
from tfdist.data.ids import class_ids
from tfdist.data.reader import Reader, read_all
from tfdist.data.source import Source

VOID = 255  # In a mask, a pixel of no class.


def all_labels(source: Source) -> np.ndarray:
    return np.concatenate(list(_chunks(source)))


def inverse_frequencies(source: Source) -> dict[int, float]:
    """Weights under which every class counts the same, and all rows as much as before."""
    counts: collections.Counter[int] = collections.Counter()
    for y in _chunks(source):
        y = np.concatenate(y) if is_ragged(y) else y
        if y.ndim > 1 and y.shape[-1] > 1 and not _is_one_hot(y):
            raise ValueError(
                f"class_weights() needs class ids or one-hot labels, and those of shape "
                f"{y.shape[1:]} are neither. Weigh boxes, or several labels to a row, in the loss."
            )
        ids = class_ids(y)
        if ids.dtype.kind not in "biuf" or (ids != np.rint(ids)).any():
            raise ValueError("class_weights() needs labels that are class ids, or one-hot.")
        ids = ids[ids != VOID] if ids.ndim > 1 else ids
        found, numbers = np.unique(ids.astype(np.int64), return_counts=True)
        counts.update(dict(zip(found.tolist(), numbers.tolist(), strict=True)))
    return {id_: counts.total() / (len(counts) * counts[id_]) for id_ in sorted(counts)}


def _is_one_hot(y: np.ndarray) -> bool:
    """Smoothed labels count too, and so do rows of no class."""
    return y.dtype.kind in "biuf" and bool(y.min() >= 0 and y.sum(-1, np.float32).max() < 1.01)


def _chunks(source: Source) -> Iterator[np.ndarray]:
    source = source.without_augmentation()
    if (known := source.labels()) is not None:
        yield known
        return
    first = source.first[1]
    if not isinstance(first, tuple) or len(first) < 2 or not isinstance(first[1], np.ndarray):
        raise ValueError("The pipeline has no labels. It must yield (x, y), with y one array.")
    if not source.in_memory:
        log.info("Reading all %d rows to find their labels.", source.num_rows)
    for arrays in read_all(Reader(source)):
        yield restructure(first, arrays)[1]
