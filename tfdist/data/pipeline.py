"""A source of rows, together with the order in which to read them."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist.common import seeds
from tfdist.common.arguments import optional_whole_number, whole_number
from tfdist.common.log import log
from tfdist.data import datasets, subsets
from tfdist.data.balancing import Balance
from tfdist.data.bucketing import Buckets
from tfdist.data.cache import Cached
from tfdist.data.functions import UserFunction
from tfdist.data.labels import inverse_frequencies
from tfdist.data.order import Steps, make_order, share_out
from tfdist.data.permutation import Indices
from tfdist.data.reader import Reader
from tfdist.data.sequences import Padding, Sequences
from tfdist.data.source import Source, Subset
from tfdist.data.subsets import PerRow
from tfdist.data.transforms import Augmented, Expanded, Mapped
from tfdist.internals import cluster_api, tf_api


class Pipeline:
    """Batches whose rows follow from the seed, the epoch and the step alone.

    Every row comes once an epoch, and a group comes whole and in order, however many shards read
    it. Make one with a builder such as `from_arrays`. A pipeline never changes, so its methods
    return new ones.

    Args:
        source: The rows, as a builder provides them.
        batch_size: The number of rows in a step, over all replicas together.
        groups: Rows that must stay together and in order. Pass a run length, or an id for each row.
        shuffle: Whether each epoch has a new order.
        seed: Selects the orders. By default it follows `keras.utils.set_random_seed`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        groups: int | ArrayLike | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        self.source = source
        self.order = make_order(source.num_rows, batch_size, groups)
        self.shuffle = bool(shuffle)
        # Not a draw, which would differ between workers that have drawn other things before.
        seed = tf_api.global_seed() if seed is None else seed
        self.given_seed = None if seed is None else seeds.resolve_seed(seed)
        self.training = True
        self.balanced_classes: Indices | None = None
        self.padding: Padding | None = None
        self.length_classes: Indices | None = None

    @property
    def seed(self) -> int:
        """The seed that selects the orders and the augmentation."""
        return seeds.process_seed if self.given_seed is None else self.given_seed

    @property
    def batch_size(self) -> int:
        """The number of rows in a step, over all replicas together."""
        return self.order.batch_size

    @property
    def num_rows(self) -> int:
        """The number of rows in an epoch."""
        return self.order.num_rows

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. The last one may be short."""
        return self.order.steps_per_epoch(self.shuffle)

    @property
    def element_spec(self) -> Any:
        """The structure of a batch, with a `tf.TensorSpec` for each of its arrays."""
        return self.reader().element_spec

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class id, where the source has names."""
        return copy.copy(self.source.class_names)

    @property
    def bad_files(self) -> dict[str, str]:
        """The files that `max_bad_files` has left out so far, each with its reason."""
        return dict(self.source.bad_files.reasons)

    def column(self, name: str) -> np.ndarray:
        """Tells what is known of each row without reading it.

        Args:
            name: The column's name, such as "path" or "label".

        Returns:
            An array with a value for each row. It is in source order, as the result of
            `tfdist.predict` is.
        """
        return subsets.column(self.source, name).copy()

    def map(
        self, fn: Callable[..., Any], *, batched: bool = False, parallel: bool = True
    ) -> Pipeline:
        """Applies a function to each example.

        Args:
            fn: A function `fn(x)` or `fn(x, y)`. It is plain Python on NumPy values, or TensorFlow
                code, which runs as a graph. It must not be random, and is tried on the first
                example at once.
            batched: Whether `fn` takes and returns many examples, along a first axis.
            parallel: Whether several threads may call a Python `fn` at once.

        Returns:
            A new pipeline of the function's results.
        """
        return self.replace(source=Mapped(self.source, UserFunction("map", fn, batched, parallel)))

    def augment(
        self,
        fn: Callable[..., Any],
        *,
        per_group: bool = False,
        parallel: bool = True,
        in_evaluation: bool = False,
    ) -> Pipeline:
        """Applies a random function to each example, in training only.

        Args:
            fn: A function `fn(x, y, seed)`, or `fn(x, seed)` without labels. `seed` is a pair of
                integers that follows from the pipeline's seed, the epoch and the example. It suits
                `np.random.default_rng` and `tf.random.stateless_*`. `tf.random` and Keras's random
                layers follow it by themselves.
            per_group: Whether all rows of a group get the same seed.
            parallel: Whether several threads may call a Python `fn` at once.
            in_evaluation: Whether evaluation and prediction apply `fn` too, with seeds that are the
                same each time. That suits a function which makes the targets, such as the masking
                for a language model.

        Returns:
            A new pipeline of the function's results.
        """
        leaders = self.order.leaders if per_group else np.asarray
        user = UserFunction("augment", fn, parallel=parallel)
        source = Augmented(self.source, user, leaders, in_evaluation)
        return self.replace(source=source, training=True)

    def expand(self, fn: Callable[..., Any], *, parallel: bool = True) -> Pipeline:
        """Turns each example into a group of rows, such as its four rotations.

        Args:
            fn: A function that returns a list of examples, or one example whose arrays have the
                group as their first axis. There, a single value such as a label goes with every
                row.
            parallel: Whether several threads may call a Python `fn` at once.

        Returns:
            A new pipeline, whose `batch_size` counts the new rows one by one.
        """
        source = Expanded(self.source, UserFunction("expand", fn, parallel=parallel))
        size, order = source.size, self.order
        groups: int | Indices = order.run_length * size
        if order.run_length != order.largest_group:
            groups = order.leaders(np.arange(source.num_rows) // size)
        return self.replace(
            source=source,
            order=make_order(source.num_rows, self.batch_size, groups),
            **self._classes_of(np.arange(source.num_rows) // size),
        )

    def padded(
        self, value: Any = 0, *, max_length: int | None = None, by_length: bool = False
    ) -> Pipeline:
        """Pads the sequences of each batch at their ends, to one of a few lengths.

        A batch gets the least of 8, 16, 32, 48, 64, 96, 128, 192 and so on that holds its longest
        row. Padding comes last, so a later `map` or `augment` still gets each row in its own
        length.

        Args:
            value: What to pad with. One value pads every array whose length differs among some rows
                that are tried at once. A tuple or dict like an example gives a value for each array
                that is to be padded.
            max_length: Longer rows are cut to this length, and no batch is padded past it.
            by_length: Whether rows of similar length share a batch in shuffled epochs. For that,
                all rows are read once, now.

        Returns:
            A new pipeline of padded batches.
        """
        padding = Padding(value, optional_whole_number("max_length", max_length))
        padded = self.replace(padding=padding, length_classes=None)
        sequences = padded._readable
        assert isinstance(sequences, Sequences)
        if by_length:
            _refuse_both(self.balanced_classes)
            padded.length_classes = sequences.length_classes
        return padded

    def cache(self, max_bytes: int = 4 << 30) -> Pipeline:
        """Keeps examples in memory once they have been read. Call it before `augment`.

        Args:
            max_bytes: The most memory to use, by default 4 GiB. Rows that do not fit are read anew
                in each epoch.

        Returns:
            A new pipeline with the same rows.
        """
        return self.replace(source=Cached(self.source, whole_number("max_bytes", max_bytes)))

    def balanced(self, labels: PerRow | None = None) -> Pipeline:
        """Samples all classes equally often in training, in epochs of the same length.

        Args:
            labels: The class of each row, a column's name, or a function of the path. By default
                the examples' own labels are used. A group has the class of its first row.

        Returns:
            A new pipeline that repeats rows of rare classes, and skips some of common ones.
        """
        _refuse_both(self.length_classes)
        classes = subsets.classes_of(self._readable, labels, "labels")
        Balance(self.order, classes, self.seed)  # It refuses what it cannot balance.
        return self.replace(balanced_classes=classes)

    def class_weights(self) -> dict[int, float]:
        """Computes weights under which all classes count the same. Masks count by their pixels.

        Returns:
            A dict from each class id to its weight, to pass to `fit` as `class_weight`.
        """
        return inverse_frequencies(self._readable)

    def split(
        self,
        fraction: float,
        by: PerRow | None = None,
        stratify: PerRow | bool | None = None,
        *,
        seed: int = 0,
    ) -> tuple[Pipeline, Pipeline]:
        """Divides the rows between two pipelines that share no group.

        An image's tiles stay on one side too. Series are split by time, with the earlier part
        first.

        Args:
            fraction: The share of the rows that the first pipeline gets.
            by: Rows that share a value stay on one side. Pass a value for each row, a column's
                name, or a function of the path.
            stratify: Classes whose shares are to be the same on both sides, given as for `by`. True
                takes the examples' labels.
            seed: Selects the split. It is not the pipeline's seed, so that no row changes sides
                when a run starts again with another order.

        Returns:
            A pipeline with about `fraction` of the rows, and one with the others.
        """
        seed = seeds.resolve_seed(seed)
        sides = subsets.split_rows(self._readable, self.order, fraction, by, stratify, seed)
        log.info("Split %d rows into %d and %d.", self.num_rows, *map(len, sides))
        return self._select(sides[0]), self._select(sides[1])

    def subset(self, indices: ArrayLike | slice, *, partial_images: bool = False) -> Pipeline:
        """Chooses some of the rows, such as a fold. It refuses to part a group.

        Args:
            indices: The numbers of the rows, a slice, or a boolean for each row.
            partial_images: Whether some tiles of an image may be chosen without the others.

        Returns:
            A new pipeline of the chosen rows.
        """
        return self._select(subsets.checked_rows(self.source, self.order, indices, partial_images))

    def _select(self, rows: Indices) -> Pipeline:
        return self.replace(
            source=Subset(self.source, rows),
            order=subsets.order_of(self.order, rows),
            **self._classes_of(rows),
        )

    def _classes_of(self, rows: Indices) -> dict[str, Indices]:
        known = {"balanced_classes": self.balanced_classes, "length_classes": self.length_classes}
        return {name: classes[rows] for name, classes in known.items() if classes is not None}

    def for_evaluation(self) -> Pipeline:
        """Gives the data as `tfdist.evaluate` reads it.

        Returns:
            A pipeline that has each row once, in source order, without augmentation.
        """
        return self._for_evaluation

    @functools.cached_property
    def _for_evaluation(self) -> Pipeline:
        source = self.source.without_augmentation()
        return self.replace(source=source, shuffle=False, training=False, balanced_classes=None)

    def dataset(
        self, epoch: int = 0, shard: int = 0, num_shards: int = 1, start_step: int = 0
    ) -> tf.data.Dataset:
        """Makes a `tf.data.Dataset` of one shard's slice of each batch, for a hand-written loop.

        The slices of all shards, joined in order, are the batch. They hold real rows only, so a
        slice may be empty, and every shard gets equally many.

        Args:
            epoch: The epoch whose order is read, counted from 0.
            shard: The shard to read, counted from 0.
            num_shards: The number of shards that share each batch.
            start_step: The first step to read. The steps before it cost nothing.

        Returns:
            A dataset with one slice for each step.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        if whole_number("shard", shard, minimum=0) >= whole_number("num_shards", num_shards):
            raise ValueError(
                f"shard={shard} does not exist with num_shards={num_shards}. "
                f"Pass a shard from 0 to {num_shards - 1}."
            )
        total = self.steps_per_epoch
        if whole_number("start_step", start_step, minimum=0) > total:
            raise ValueError(
                f"start_step={start_step} is past the end of an epoch. Pass at most {total}."
            )

        def share(steps: Steps) -> list[int]:
            return share_out(steps.edges, num_shards)[shard : shard + 2]

        def slices(epoch: int, start: int, stop: int) -> Iterator[Steps]:
            return (steps.part(*share(steps)) for steps in self.steps(epoch, start, stop))

        span, rows = range(start_step, total), -(-self.batch_size // num_shards)
        if self.padding:  # The longest row of a batch may be another shard's.
            reader, size = self.reader(), self.batch_size
            return datasets.as_dataset(reader, self.steps, lambda: epoch, span, size, True, share)
        ends = (next(slices(epoch, step, step + 1)) for step in (0, total - 1))
        uneven = num_shards > 1 and not self.order.regular
        empty = uneven or not all(each.rows.size for each in ends)
        return datasets.as_dataset(self.reader(), slices, lambda: epoch, span, rows, empty)

    def for_keras(
        self, strategy: tf.distribute.Strategy, *, drop_remainder: bool = False
    ) -> tf.data.Dataset:
        """Makes a dataset for stock `model.fit`. For validation, call it on `for_evaluation()`.

        It raises `ValueError` where Keras would tear a group or weigh rows unequally.

        Args:
            strategy: The strategy that the model was built under.
            drop_remainder: Whether to leave out a short last batch.

        Returns:
            A `tf.data.Dataset` of whole batches, with a new order on each pass.
        """
        replicas = strategy.num_replicas_in_sync
        if cluster_api.place_in_cluster(strategy)[1] > 1:
            raise ValueError("Keras's own fit does not run on several workers. Use tfdist.fit.")
        if replicas > 1 and self.source.bad_files.limit:
            raise ValueError(
                "max_bad_files makes batches short, which model.fit cannot divide among "
                f"{replicas} replicas. Leave it out, or use tfdist.fit."
            )
        count = datasets.steps_for_keras(self.order, self.steps_per_epoch, replicas, drop_remainder)
        next_epoch = itertools.count().__next__
        return datasets.as_dataset(
            self.reader(), self.steps, next_epoch, range(count), self.batch_size
        )

    def steps(self, epoch: int, start: int, stop: int) -> Iterator[Steps]:
        """Tells which rows make up some steps, for tfdist's own use.

        Args:
            epoch: The epoch, counted from 0.
            start: The first step.
            stop: The step after the last.

        Returns:
            An iterator of runs of steps.
        """
        for steps in self.order.steps(self.seed if self.shuffle else None, epoch, start, stop):
            rows, visits = steps.rows, np.array(epoch)
            if self._balance:
                rows, visits = self._balance.sample(rows, epoch)
            elif self._buckets:
                rows = self._buckets.replacements(epoch)[rows]
            draws = seeds.mix(self.seed, visits) if self.training else steps.draws
            yield Steps(rows, steps.edges, np.broadcast_to(draws, rows.shape))

    @functools.cached_property
    def _balance(self) -> Balance | None:
        classes = self.balanced_classes
        return None if classes is None else Balance(self.order, classes, self.seed)

    @functools.cached_property
    def _buckets(self) -> Buckets | None:
        classes = self.length_classes if self.shuffle else None
        return None if classes is None else Buckets(self.order, classes, self.seed)

    def reader(self) -> Reader:
        """Makes a reader of the rows, for tfdist's own use.

        Returns:
            A reader. If the pipeline is padded, its source is a `Sequences`.
        """
        return Reader(self._readable)

    @functools.cached_property
    def _readable(self) -> Source:
        return Sequences(self.source, self.padding) if self.padding else self.source

    def replace(self, **attributes: Any) -> Pipeline:
        """Copies the pipeline, for tfdist's own use.

        Args:
            **attributes: The attributes in which the copy differs.

        Returns:
            The copy.
        """
        twin = copy.copy(self)
        is_same = (
            attributes.get("source", self.source) is self.source and "padding" not in attributes
        )
        for cached in ("_balance", "_buckets", "_for_evaluation", *["_readable"] * (not is_same)):
            vars(twin).pop(cached, None)
        vars(twin).update(attributes)
        return twin

    def __repr__(self) -> str:
        classes = f", class_names={self.class_names}" if self.class_names else ""
        return (
            f"<Pipeline of {self.num_rows} rows, batch_size={self.batch_size}, "
            f"steps_per_epoch={self.steps_per_epoch}, shuffle={self.shuffle}{classes}>"
        )


def _refuse_both(other_classes: Indices | None) -> None:
    if other_classes is not None:
        raise ValueError(
            "balanced() and by_length=True both choose the rows of each batch. Leave one out; "
            "class_weight=pipeline.class_weights() evens out the classes too."
        )
