"""Records from slow storage: how many requests they take, for which bytes, and when."""

import functools
import http.server
import threading
import weakref

import keras
import numpy as np
import pytest

import tfdist
from tests.data.support import batches, write_records
from tfdist.data import BadFileError, from_tfrecords, lookahead
from tfdist.data.files import ranges, remote, storage

SIZE, ROWS = 20_000, 240


class Bucket:
    """Stands in for remote storage, and notes the (size, start) of each request."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.requests, self.before_answering = folder, [], lambda: None
        monkeypatch.setattr(remote, "connect", functools.partial(self._connect, remote.connect))

    def _connect(self, connect, path):
        def request(size, start):
            self.requests.append((size, start))
            self.before_answering()
            return read_at(size, start)

        length, read_at = connect(path)
        return length, request

    def pipeline(self, size=SIZE, rows=ROWS, batch_size=8, **options):
        """Each record is its number, again and again."""
        for name, numbers in enumerate(np.split(np.arange(rows, dtype=np.int32), 3)):
            write_records(self.folder / str(name), [n.tobytes() * (size // 4) for n in numbers])
        urls = [f"file://{self.folder}/{name}" for name in range(3)]
        pipeline = from_tfrecords(urls, batch_size, seed=1, **options).map(number_of)
        self.requests.clear()
        return pipeline

    @property
    def bytes_read(self):
        return sum(size for size, _ in self.requests)


def number_of(record):
    return np.frombuffer(record, np.int32, 1)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    return Bucket(tmp_path, monkeypatch)


@pytest.mark.parametrize("window", [1, 30 * SIZE, 1 << 30])
def test_the_order_depends_on_neither_the_storage_nor_the_window(bucket, window, monkeypatch):
    monkeypatch.setattr(lookahead, "WINDOW_BYTES", window)
    found = batches(bucket.pipeline(), 3)
    expected = batches(tfdist.data.from_arrays(np.arange(ROWS)[:, None], 8, seed=1), 3)
    np.testing.assert_array_equal(found, expected)
    assert ROWS * SIZE <= bucket.bytes_read <= ROWS * (SIZE + 16)


def test_a_shard_that_resumes_reads_only_its_own_coming_rows(bucket):
    rows = sum(map(len, batches(bucket.pipeline(), 0, 1, 4, 10)))
    assert rows == 40 and rows * SIZE <= bucket.bytes_read <= rows * (SIZE + 16)


def test_a_shard_without_rows_asks_for_nothing(bucket):
    assert not any(map(len, batches(bucket.pipeline(100), 0, 15, 16))) and not bucket.requests


def test_requests_for_many_batches_are_in_flight_at_once(bucket):
    pipeline, together = bucket.pipeline(), threading.Event()

    def wait_for_others():
        if len(bucket.requests) >= 30:
            together.set()
        assert together.wait(60)

    bucket.before_answering = wait_for_others
    assert sum(map(len, batches(pipeline, 0, 0, 4))) == 60 and together.is_set()


def test_small_records_share_requests(bucket):
    assert len(np.unique(batches(bucket.pipeline(100, 3000, 100)))) == 3000
    assert len(bucket.requests) == 3


def test_only_two_windows_are_held(bucket, monkeypatch):
    monkeypatch.setattr(lookahead, "WINDOW_BYTES", 24 * SIZE)
    pipeline, held, windows = bucket.pipeline(), weakref.WeakSet(), []
    fetch = pipeline.source.fetch

    def noted(rows):
        held.add(fetched := fetch(rows))
        windows.append(len(rows))
        return fetched

    monkeypatch.setattr(pipeline.source, "fetch", noted)
    ahead = lookahead.Lookahead(pipeline.source, (s.rows for s in pipeline.steps(0, 0, 30)))
    for step in range(30):
        ahead.advance(1)
        assert len(held) == (2 if step < 27 else 1)
    assert windows == [24] * 10


def test_rows_in_the_cache_are_not_fetched(bucket):
    pipeline = bucket.pipeline().subset(np.arange(100, 200)).cache()
    batches(pipeline)
    bucket.requests.clear()
    assert sorted(np.concatenate(batches(pipeline, 1)).flat) == [*range(100, 200)]
    assert not bucket.requests


def test_fit_fetches_an_epoch_ahead_of_its_steps(bucket):
    pipeline = bucket.pipeline(100).map(lambda n: (n / ROWS, n / ROWS))
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    counts = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(len(bucket.requests))
    )
    tfdist.fit(model, pipeline, epochs=2, verbose=0, callbacks=[note])
    assert counts[1] - counts[0] == 3


def test_a_request_that_fails_ahead_of_time_is_made_again(bucket):
    pipeline, errors = bucket.pipeline(), [ConnectionError("reset")]

    def fail_once():
        for error in [errors.pop() for _ in errors[:]]:
            raise error

    bucket.before_answering = fail_once
    assert len(np.unique(batches(pipeline))) == ROWS and not errors


def test_a_damaged_record_is_named(bucket):
    pipeline = bucket.pipeline()
    with open(bucket.folder / "1", "r+b") as file:
        file.seek(2 * SIZE + 100)
        file.write(b"?")
    with pytest.raises(Exception, match="/1: its record 2 is damaged"):
        batches(pipeline)


def test_a_failure_of_the_storage_is_not_blamed_on_the_cache_folder(bucket):
    def fail_after_the_head():
        if len(bucket.requests) > 1:
            raise OSError("the service is unavailable")

    bucket.before_answering = fail_after_the_head
    with pytest.raises(BadFileError, match="the service is unavailable"):
        from_tfrecords([f"file://{write_records(bucket.folder / 'a', [b'a'])}"], 1)


def test_files_that_were_unpacked_mix_with_remote_ones(tmp_path):
    write_records(tmp_path / "a", [b"0", b"1"], "GZIP")
    write_records(tmp_path / "b", [b"2", b"3"])
    pipeline = from_tfrecords([f"file://{tmp_path}/{name}" for name in "ab"], 4)
    assert sorted(batches(pipeline)[0]) == [b"0", b"1", b"2", b"3"]


def test_google_storage_is_asked_for_exact_ranges(monkeypatch):
    from obstore.exceptions import UnauthenticatedError
    from obstore.store import GCSStore

    content, asked = np.random.default_rng(0).bytes(100_000), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/b/a" else 404)
            self.finish_headers(len(content))

        def do_GET(self):
            asked.append(self.headers["Range"].removeprefix("bytes="))
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.finish_headers(last + 1 - first)
            self.wfile.write(content[first : last + 1])

        def finish_headers(self, length):
            self.send_header("Content-Length", str(length))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("ETag", "1")
            self.end_headers()

    def local_store(bucket, **options):
        if not options["skip_signature"]:
            raise UnauthenticatedError("no credentials")
        options["client_options"]["allow_http"] = True
        return GCSStore(bucket, base_url=f"http://127.0.0.1:{server.server_port}", **options)

    monkeypatch.setattr("obstore.store.GCSStore", local_store)
    monkeypatch.setattr(remote, "_store", remote._store.__wrapped__)
    monkeypatch.setattr(remote, "_public_buckets", set())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        found = ranges.read_ranges("gs://b/a", np.array([5, 20, 90_000]), np.array([10, 10, 7]))
        with storage.open_file("gs://b/a") as file:
            whole = file.read()
        with pytest.raises(FileNotFoundError, match="gs://b/missing"):
            storage.open_file("gs://b/missing")
        server.shutdown()
    assert found == [content[5:15], content[20:30], content[90_000:90_007]] and whole == content
    assert sorted(asked) == ["0-99999", "5-29", "90000-90006"]
