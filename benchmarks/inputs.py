"""Times the dataset builders beside the stock readers, and measures what large inputs cost.

python -m benchmarks.inputs --cases=arrays,jpegs

Without `--cases`, it runs all that have a stock reader beside them.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import io
import math
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from absl import app, flags

from benchmarks import input_files
from tfdist import data
from tfdist.data.files import remote, storage

BATCH_SIZE = 128
_ROUNDS = 5
_AUTO = tf.data.AUTOTUNE
_REQUEST_SECONDS = 0.03
_STOCK_REQUEST_BYTES = 64 << 20  # What TensorFlow asks Cloud Storage for at a time.


def compare(
    title: str, rows: int, ours: tf.data.Dataset, *, wait: float = 0, **peers: tf.data.Dataset
) -> None:
    """Times `ours` and each of the `peers` in turn, and prints their rates. Peers `wait` first.

    A graph drains each dataset, since a Python loop would be the limit. The clock stops at the last
    batch: closing a tuned dataset can take as long again.
    """

    def counter(dataset: tf.data.Dataset) -> Any:
        def add(state: Any, batch: Any) -> Any:
            return state[0] + tf.shape(tf.nest.flatten(batch)[0])[0], tf.timestamp()

        return tf.function(lambda: dataset.reduce((0, tf.timestamp()), add), autograph=False)

    counters = {name: counter(each) for name, each in {"tfdist": ours, **peers}.items()}
    seconds: dict[str, list[float]] = {name: [] for name in counters}
    for _ in range(1 + _ROUNDS):
        for name, count in counters.items():
            start = time.time()
            if wait and name in peers:
                time.sleep(wait)
            found, end = count()
            if int(found) != rows:
                raise RuntimeError(f"{title}: {name} gave {found} rows, not {rows}.")
            seconds[name].append(float(end) - start)
    rates = {name: rows / statistics.median(each[1:]) for name, each in seconds.items()}
    print(title)
    for name, rate in rates.items():
        print(f"  {name:10} {rate:11,.0f} rows/s   tfdist is {rates['tfdist'] / rate:5.2f}x")


def arrays(_: Path) -> None:
    images, labels = input_files.small_images()
    rows = len(labels)
    for pair in ((images, labels), (images.astype("float32"), labels)):
        title, stock = f"{pair[0].dtype} arrays", tf.data.Dataset.from_tensor_slices(pair)
        ours = functools.partial(data.from_arrays, pair, BATCH_SIZE)
        shuffled = stock.shuffle(rows, seed=0)
        compare(title, rows, ours().dataset(), stock=_batched(shuffled))
        grouped = _batched(stock.batch(4).shuffle(rows).unbatch())
        compare(f"{title}, groups of 4", rows, ours(groups=4).dataset(), stock=grouped)
        shard = _batched(shuffled.shard(8, 0), BATCH_SIZE // 8)
        # What tf.data itself takes for as many steps: one batch, over and over.
        floor = tf.data.Dataset.from_tensors(labels[: BATCH_SIZE // 8]).repeat(rows // BATCH_SIZE)
        floor = floor.concatenate(tf.data.Dataset.from_tensors(labels[: rows % BATCH_SIZE // 8]))
        own = ours().dataset(0, 0, 8)
        floor = floor.with_options(own.options())
        compare(f"{title}, one shard of 8", rows // 8, own, stock=shard, constant=floor)


def _batched(dataset: tf.data.Dataset, size: int = BATCH_SIZE) -> tf.data.Dataset:
    return dataset.batch(size).prefetch(_AUTO)


def jpegs(root: Path, count: int, height: int, width: int) -> None:
    folder = input_files.jpegs(root, count, height, width)
    with contextlib.redirect_stdout(io.StringIO()):
        stock = keras.utils.image_dataset_from_directory(folder, image_size=(224, 224))
    decoding = tf.data.Dataset.from_tensor_slices(stock.file_paths).map(
        lambda path: tf.io.decode_jpeg(tf.io.read_file(path))[:1, :1], _AUTO
    )
    ours = data.from_directory(folder, 32, image_size=224)
    title = f"JPEGs of {width}x{height}, to 224x224"
    compare(title, count, ours.dataset(), stock=stock, decoding=_batched(decoding, 32))
    _seek(ours)


def _seek(pipeline: data.Pipeline) -> None:
    def first_batch(step: int) -> float:
        start = time.perf_counter()
        next(iter(pipeline.dataset(start_step=step)))
        return time.perf_counter() - start

    steps = 0, pipeline.steps_per_epoch * 9 // 10 - 1
    early, late = (statistics.median(first_batch(step) for _ in range(_ROUNDS)) for step in steps)
    print(f"  first batch: {early:.3f} s at the start, {late:.3f} s at 90%")


def records(root: Path, count: int, size: int, slow: bool = False) -> None:
    def parse(batch: tf.Tensor) -> Any:
        kinds = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], "int64")}
        example = tf.io.parse_example(batch, kinds)
        return tf.io.decode_raw(example["x"], tf.uint8), example["y"]

    folder = input_files.records(root, count, size)
    paths = sorted(map(str, folder.iterdir()))
    stock = tf.data.TFRecordDataset(paths, num_parallel_reads=_AUTO)
    stock = stock.shuffle(min(count // 8, 10_000)).batch(BATCH_SIZE).map(parse, _AUTO)
    _compare_records(
        f"TFRecords of {size} bytes, parsed",
        lambda: data.from_tfrecords(paths, BATCH_SIZE).map(parse, batched=True),
        stock.prefetch(_AUTO),
        folder if slow else None,
    )


def tfds(root: Path, count: int, side: int, slow: bool = False) -> None:
    from tensorflow_datasets import ReadConfig, builder_from_directory

    folder = input_files.prepared(root, count, side)
    stock = builder_from_directory(folder).as_dataset(
        "train", as_supervised=True, shuffle_files=True, read_config=ReadConfig(try_autocache=False)
    )
    _compare_records(
        f"TFDS images of {side}x{side}",
        lambda: data.from_tfds(folder, BATCH_SIZE),
        _batched(stock.shuffle(1000)),
        folder if slow else None,
    )


def _compare_records(
    title: str, build: Callable[[], data.Pipeline], stock: tf.data.Dataset, slow: Path | None
) -> None:
    """With `slow`, that folder stands in for a bucket.

    TensorFlow's readers cannot be sent to a stand-in. So the stock chain reads the local files,
    after it has waited for the requests of the largest, as if it read all of them at once.
    """
    if slow is None:
        ours = build()
        compare(title, ours.num_rows, ours.dataset(), stock=stock)
        return _seek(ours)
    sizes = [file.stat().st_size for file in slow.iterdir()]
    wait = math.ceil(max(sizes) / _STOCK_REQUEST_BYTES) * _REQUEST_SECONDS
    with _slow_storage(slow) as requests:
        ours = build()
        requests.clear()
        title = f"{title}, at {1000 * _REQUEST_SECONDS:.0f} ms a request"
        compare(title, ours.num_rows, ours.dataset(), wait=wait, stock=stock)
        count, share = len(requests) / (1 + _ROUNDS), sum(requests) / (1 + _ROUNDS) / sum(sizes)
        print(f"  an epoch: {count:,.0f} requests, for {share:.2f} times the files' bytes")


@contextlib.contextmanager
def _slow_storage(folder: Path) -> Iterator[list[int]]:
    """Makes tfdist take `folder` for remote storage. Yields the sizes of the requests to it."""
    requests: list[int] = []

    def connect(path: str) -> tuple[int, remote.ReadAt]:
        def read_at(size: int, start: int) -> bytes:
            requests.append(size)
            time.sleep(_REQUEST_SECONDS)
            return os.pread(descriptor, size, start)

        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        time.sleep(_REQUEST_SECONDS)
        return os.path.getsize(path), read_at

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(remote, "connect", connect))
        stack.enter_context(
            mock.patch.object(storage, "is_remote", lambda path: Path(path).is_relative_to(folder))
        )
        yield requests


def paths(_: Path) -> None:
    for count in (3_000_000, 30_000_000):
        _in_new_process(_list_paths, count)


def _list_paths(count: int) -> None:
    names = [f"/scans/{row >> 10}/{row}.dcm" for row in range(count)]
    with _cost(f"{count:,} paths, to the first batch"):
        next(iter(data.from_files(names, BATCH_SIZE, groups=4).dataset()))


def large(root: Path) -> None:
    for write in (input_files.large_tiff, input_files.large_dicom):
        _in_new_process(_read_tiles, next(write(root).iterdir()))


def _read_tiles(path: Path) -> None:
    with _cost(f"An epoch of tiles from 2 GiB of {path.suffix}"):
        rows = sum(map(len, data.from_large_images([path], 32).dataset()))
    print(f"  {rows} tiles")


def _in_new_process(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` in a new process, since a process's peak memory cannot be reset."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


@contextlib.contextmanager
def _cost(title: str) -> Any:
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    print(f"{title}: {seconds:.2f} s, {(peak - before) / 1e6:.0f} MB more memory", flush=True)


_COMPARISONS: dict[str, Callable[[Path], None]] = {
    "arrays": arrays,
    "jpegs": lambda root: jpegs(root, 2000, 375, 500),
    "large_jpegs": lambda root: jpegs(root, 300, 1200, 1600),
    "records": lambda root: records(root, 8000, 100_000),
    "small_records": lambda root: records(root, 200_000, 784),
    "tfds": lambda root: tfds(root, 2000, 224),
    "small_tfds": lambda root: tfds(root, 16_000, 32),
    "slow_records": lambda root: records(root, 8000, 100_000, slow=True),
    "slow_small_records": lambda root: records(root, 200_000, 784, slow=True),
    "slow_tfds": lambda root: tfds(root, 2000, 224, slow=True),
}
CASES = {**_COMPARISONS, "paths": paths, "large": large}


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(flags.FLAGS.folder or scratch).resolve()
        os.environ["TFDIST_CACHE_DIR"] = scratch
        for name in flags.FLAGS.cases:
            CASES[name](root)


if __name__ == "__main__":
    flags.DEFINE_list("cases", list(_COMPARISONS), f"Any of {', '.join(CASES)}.")
    flags.DEFINE_string("folder", None, "Keeps the generated files, 6 GB in all, for another run.")
    flags.register_validator("cases", set(CASES).issuperset, f"Choose from {', '.join(CASES)}.")
    app.run(main)
