"""Data that is quick to make, and from which a model learns within a few dozen steps.

Each function takes its sizes, then a random generator, the number of steps and the batch size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.workloads.workload import CLASSES

Shape = tuple[int, ...]
Pair = tuple[Any, Any]
VOCABULARY = 8000


def patterns(shape: Shape, random: Generator, steps: int, size: int, labelled: int = 0) -> Pair:
    """A fixed pattern for each class, too noisy for a loss of zero.

    Each position along the first `labelled` axes of a row has a class of its own.
    """
    y = random.integers(CLASSES, size=(steps * size, *shape[:labelled]), dtype=np.int32)
    marks = random.standard_normal((CLASSES, *shape[labelled:]), np.float32)
    x = random.standard_normal((len(y), *shape), np.float32)
    x += (marks * np.float32(4 / np.sqrt(marks[0].size)))[y]
    return x, y


def tinted_images(shape: Shape, random: Generator, steps: int, size: int) -> Pair:
    """Noise with a colour for each class, which survives flips, turns and zooms."""
    y = random.integers(CLASSES, size=steps * size, dtype=np.int32)
    x = random.random((len(y), *shape), np.float32)
    x += random.uniform(-1, 0, (CLASSES, 1, 1, shape[-1])).astype(np.float32)[y]
    return x, y


def glyphs(shape: Shape, random: Generator, steps: int, size: int) -> Pair:
    """Unlabelled images in [0, 1]: a bright square on black, with other gaps for each class."""
    height, width, _ = shape
    square = np.zeros(shape, np.float32)
    square[height // 4 : -height // 4, width // 4 : -width // 4] = 0.9
    kinds = square * (random.random((CLASSES, *shape)) < 0.9)
    x = kinds[random.integers(CLASSES, size=steps * size)]
    return x + 0.1 * random.random(x.shape, np.float32), None


def marked_tokens(length: int, share: float, random: Generator, steps: int, size: int) -> Pair:
    """Random tokens, of which a `share` name the row's class. None is 0, which is for padding."""
    y = random.integers(CLASSES, size=steps * size, dtype=np.int32)
    tokens = random.integers(1, VOCABULARY, size=(len(y), length), dtype=np.int32)
    return np.where(random.random(tokens.shape) < share, y[:, None] + 1, tokens), y


def varying_batches(
    shortest: int, longest: int, random: Generator, steps: int, size: int
) -> list[Pair]:
    """Batches of many lengths. Each is padded only as far as its own longest row."""
    lengths = random.permutation(np.linspace(shortest, longest, steps).round().astype(int))
    batches = (marked_tokens(length, 0.1, random, 1, size) for length in lengths)
    return [(_ragged(x, random), y) for x, y in batches]


def sentences(length: int, random: Generator, steps: int, size: int) -> Pair:
    """Padded rows with their classes, in the form that BERT reads."""
    tokens, y = marked_tokens(length, 0.5, random, steps, size)
    tokens = _ragged(tokens, random)
    mask = np.sign(tokens)
    return {"token_ids": tokens, "segment_ids": np.zeros_like(tokens), "padding_mask": mask}, y


def running_text(length: int, words: int, random: Generator, steps: int, size: int) -> Pair:
    """Full rows of tokens and each one's successor, in the form that GPT-2 reads."""
    tokens = _zipf(words, (steps * size, length + 1), random)
    x, y = tokens[:, :-1].copy(), tokens[:, 1:].copy()
    return {"token_ids": x, "padding_mask": np.ones_like(x)}, y


def translations(length: int, words: int, random: Generator, steps: int, size: int) -> Pair:
    """Padded sentences. Each is translated word for word, and cut off at a length of its own."""
    source = _ragged(1 + _zipf(words - 1, (steps * size, length), random), random)
    dictionary = np.append(0, 1 + random.permutation(words - 1)).astype(np.int32)
    target = _ragged(dictionary[source[:, : 3 * length // 4 + 1]], random)
    return {"source": source, "target": target[:, :-1].copy()}, target[:, 1:].copy()


def known_ids(count: int) -> np.ndarray:
    """Sorted ids with gaps, so that finding one's row takes a look-up."""
    return 3 + 7 * np.arange(count, dtype=np.int64)


def ratings(count: int, random: Generator, steps: int, size: int) -> Pair:
    """Pairs of ids, some far more common than others. The user decides the class."""
    users, items = _zipf(count, (2, steps * size), random)
    ids = random.permutation(known_ids(count))
    return {"user": ids[users], "item": ids[items]}, users % CLASSES


def _zipf(count: int, shape: Shape, random: Generator) -> np.ndarray:
    """Numbers below `count`, with a frequency that is about inverse to their rank."""
    return (count ** random.random(shape) - 1).astype(np.int32)


def _ragged(tokens: np.ndarray, random: Generator) -> np.ndarray:
    """Replaces up to the last half of each row with padding. The first row stays whole."""
    rows, length = tokens.shape
    kept = np.append(length, random.integers(length // 2, length + 1, size=rows - 1))
    return tokens * (np.arange(length) < kept[:, None])
