"""The messages that the workers of a cluster exchange outside the compiled loop."""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.internals import cluster_api, cluster_errors
from tfdist.machine import heartbeat
from tfdist.platforms import find_cluster
from tfdist.strategies import arrival

TIMEOUT_VARIABLE = "TFDIST_TIMEOUT_SECONDS"
_DEFAULT_TIMEOUT = 600
_SECONDS_TO_LEAVE = 20
_POLL_MILLISECONDS = 250
_SECONDS_OF_STANDSTILL = 2
_CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.UnavailableError,
)
_GROUP_KEY = 1 << 20  # Far from those that TensorFlow's strategies count up to.


class OtherWorkerError(RuntimeError):
    """Raised on a worker that cannot go on because of what happened to another."""


class Workers:
    """One worker's link to all the others. Each must call the same methods in the same order."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count
        self.is_chief = rank == 0
        self._calls = self._meetings = 0  # Calls that have ended, and meetings since then.
        self._broken = self._interrupted = False
        self._failure = ""  # What another worker's call ended with, once that is known here.
        self._own_failure = ""

    def meet(self, occasion: str, message: Any = None) -> list[Any]:
        """Waits until every worker has reached `occasion`, and returns their messages (JSON)."""
        if self.count == 1:
            return [message]
        self._meetings += 1
        cluster_api.post(
            f"{self._key(self._meetings)}/{self.rank}", json.dumps([occasion, message])
        )
        timeout = timeout_seconds(_DEFAULT_TIMEOUT)
        deadline = time.monotonic() + timeout
        messages = []
        for rank in range(self.count):
            heard = self._await(f"{self._key(self._meetings)}/{rank}", deadline)
            if not heard and self._failure:
                raise self._given_up()
            theirs, their_message = json.loads(heard) if heard else (None, None)
            if theirs != occasion:
                late = f"has not come in {timeout:g} s (set {TIMEOUT_VARIABLE} to wait longer)"
                instead = f"reached {theirs}" if heard else late
                raise OtherWorkerError(
                    f"Worker {self.rank} reached {occasion}, but worker {rank} {instead}. Every "
                    "worker must make the same calls of fit, evaluate and predict: "
                    "do not put one under `if tfdist.is_chief():`."
                )
            messages.append(their_message)
        self._own_failure = ""  # All have come, so none was left behind.
        return messages

    def sum(self, values: Sequence[float], channel: int = 0) -> np.ndarray:
        """Sums a few numbers over the workers. Each thread that talks needs its own `channel`."""
        if self.count == 1:
            return np.array(values, np.float64)
        with _waiting():
            instance = _instance_key(channel, 0, len(values))
            return _summed(values, self.count, _GROUP_KEY + channel, instance)

    def broadcast(self, arrays: Sequence[Any], sender: int = 0, channel: int = 0) -> list[Any]:
        """Returns the sender's arrays on every worker."""
        if self.count == 1:
            return list(arrays)
        sending = self.rank == sender
        with tf.device("CPU:0"):
            tensors = [tf.constant(array) for array in arrays if sending]
            pieces = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
            header = json.dumps(
                [[len(p), t.dtype.name] for p, t in zip(pieces, tensors, strict=True)]
            )
            payload = b"".join([header.encode(), b"\n", *pieces])
            size = int(self.sum([len(payload) * sending], channel)[0])
            # TensorFlow remembers each shape under a key of its own, so only a few shapes are used.
            size_class = math.ceil(4 * math.log2(max(size, 64)))
            words = math.ceil(2 ** (size_class / 4) / 8)
            keys = {
                "group_size": self.count,
                "group_key": _GROUP_KEY + channel,
                "instance_key": _instance_key(channel, sender + 1, size_class),
            }
            if sending:
                padded = np.frombuffer(payload.ljust(words * 8, b"\0"), np.int64)
                tf.raw_ops.CollectiveBcastSendV2(input=padded, **keys)
                return list(arrays)
            received = tf.raw_ops.CollectiveBcastRecvV2(shape=[words], T=tf.int64, **keys)
            listing, _, body = received.numpy().tobytes().partition(b"\n")
            results, start = [], 0
            for length, dtype in json.loads(listing):
                results.append(tf.io.parse_tensor(body[start : start + length], dtype).numpy())
                start += length
            return results

    @contextlib.contextmanager
    def in_a_call(self) -> Iterator[None]:
        """Surrounds `fit`, `evaluate` or `predict`. If it fails on one worker, it ends on all."""
        if self.count == 1:
            yield
            return
        key, ended = self._key("failure"), threading.Event()
        listener = threading.Thread(None, self._listen, "tfdist-cluster", [key, ended], daemon=True)
        listener.start()
        try:
            if self._failure:
                raise self._given_up()
            with self._explaining_losses():
                yield
        except BaseException as error:
            if not self._broken:
                self._own_failure = f"worker {self.rank} failed with {error!r:.500}"
                self._tell(key, self._own_failure)
            raise
        finally:
            ended.set()
            listener.join()
            self._calls, self._meetings = self._calls + 1, 0

    def _listen(self, key: str, ended: threading.Event) -> None:
        """Frees this worker from waiting for one that has left the call with an error.

        It looks for such an error only once the heartbeat has stood still for a while. So an error
        that all workers raise together leaves the cluster fit for the next call.
        """
        beats = None
        while not ended.wait(_SECONDS_OF_STANDSTILL):
            before, beats = beats, heartbeat.beats()
            with contextlib.suppress(tf.errors.OpError):
                if before == beats and (failure := cluster_api.fetch(key, _POLL_MILLISECONDS)):
                    self._failure = failure
                    cluster_api.abort_collectives(failure)
                    return

    def _given_up(self) -> OtherWorkerError:
        return OtherWorkerError(
            f"Worker {self.rank} cannot go on, because {self._failure}. A cluster does not recover "
            "from an error on only some of its workers, even if that is caught. Start all workers "
            "again: with a Checkpoint callback, training resumes."
        )

    def _key(self, event: int | str) -> str:
        return f"tfdist/{self._calls}/{event}"

    @contextlib.contextmanager
    def _explaining_losses(self) -> Iterator[None]:
        self._interrupted = True
        try:
            yield
            self._interrupted = False
        except _CONNECTION_ERRORS as error:
            self._failure = self._failure or self._own_failure
            if self._failure:
                raise self._given_up() from error
            if not cluster_errors.LOST_CONNECTION.search(error.message):
                raise
            self._broken = True
            raise OtherWorkerError(
                f"Worker {self.rank} lost {self._who_and_why(error)} "
                "Start all workers again: with a Checkpoint callback, training resumes."
            ) from error

    def _who_and_why(self, error: tf.errors.OpError) -> str:
        if (cluster := find_cluster()) and (cut_off := arrival.out_of_reach(cluster)):
            return cut_off
        named = cluster_errors.LOST_WORKER.findall(error.message)
        who = "another worker" if self.count > 2 else f"worker {1 - self.rank}"
        return (
            f"{' '.join(named[-1]) if named else who}, which has crashed, frozen or been shut "
            "down. The cause is at the end of that worker's log."
        )

    def leave_with_the_program(self) -> None:
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Tells a worker that waits for this one that it waits in vain."""
        if self._broken:
            return
        key = self._key(self._meetings + 1)
        self._tell(f"{key}/{self.rank}", json.dumps(["the end of its program", None]))
        # The chief holds the messages, and a platform may end all workers when it ends.
        if not self.is_chief or hasattr(sys, "last_value"):
            return
        patience = _SECONDS_TO_LEAVE if self._interrupted else timeout_seconds(_DEFAULT_TIMEOUT)
        deadline = time.monotonic() + patience
        with contextlib.suppress(tf.errors.OpError):  # One is lost, but others may still work.
            if not all(self._await(f"{key}/{rank}", deadline) for rank in range(1, self.count)):
                return
            deadline = time.monotonic() + _SECONDS_TO_LEAVE
        if cluster := find_cluster():
            arrival.wait_until_gone(cluster.addresses[1:], deadline - time.monotonic())

    def _tell(self, key: str, value: str) -> None:
        """Posts a last word, and stays until it has arrived, if it can."""
        cluster_api.post(key, value)
        with contextlib.suppress(tf.errors.OpError):
            self._await(key, time.monotonic() + _SECONDS_TO_LEAVE)

    def _await(self, key: str, deadline: float) -> str | None:
        # Short waits, so that Ctrl-C is heard.
        with _waiting():
            while (value := cluster_api.fetch(key, _POLL_MILLISECONDS)) is None:
                if self._failure or time.monotonic() > deadline:
                    break
                self._raise_if_one_is_lost()
        return value

    def _raise_if_one_is_lost(self) -> None:
        """Sums over this worker alone. TensorFlow tells of a loss only by failing collectives."""
        _summed([0], 1, _GROUP_KEY - 1 - self.rank, _instance_key(0, 0, 0) - 1 - self.rank)


def timeout_seconds(default: float) -> float:
    try:
        return float(os.environ.get(TIMEOUT_VARIABLE) or default)
    except ValueError:
        raise ValueError(f"{TIMEOUT_VARIABLE} is not valid. Set it to a number.") from None


def _summed(values: Sequence[float], workers: int, group: int, instance: int) -> np.ndarray:
    with tf.device("CPU:0"):
        total = tf.raw_ops.CollectiveReduceV2(
            input=tf.constant(values, tf.float64),
            instance_key=instance,
            merge_op="Add",
            final_op="Id",
            ordering_token=[],
            group_size=workers,
            group_key=group,
            communication_hint="ring",
        )
    return np.asarray(total)


def _waiting() -> contextlib.AbstractContextManager[None]:
    if threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()
    return heartbeat.doing(heartbeat.Activity.WAITING)


def _instance_key(channel: int, kind: int, size: int) -> int:
    return (1 << 30) + (channel << 26) + (kind << 10) + size


_of_cluster: list[Workers] = []


def workers_of(strategy: tf.distribute.Strategy) -> Workers:
    rank, count = cluster_api.place_in_cluster(strategy)
    if count == 1:
        return Workers()
    if not _of_cluster:  # A process joins only one cluster.
        _of_cluster.append(Workers(rank, count))
        _of_cluster[0].leave_with_the_program()
    return _of_cluster[0]
