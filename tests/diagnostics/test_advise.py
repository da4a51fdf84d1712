"""The verdicts are tested on given figures, and the trials on what does not rest on a timing."""

import os
import random
import threading
import time
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import compiled, mlp, normal, one_weight, regression_data
from tfdist.diagnostics.advising import isolation, limits, search
from tfdist.diagnostics.advising.noise import measure_noise_scale
from tfdist.diagnostics.advising.projection import Link, project
from tfdist.diagnostics.advising.sample import take_sample
from tfdist.diagnostics.advising.setups import Setup
from tfdist.diagnostics.advising.trial import Trial, doubt_of

GPU = Setup("gpu")


@pytest.mark.parametrize(
    ("setup", "quarter", "together", "reading", "limit"),
    [
        (GPU, 0.009, None, 0, "overhead"),
        (GPU, 0.003, None, 0.009, "arithmetic"),
        (GPU, 0.003, None, 0.011, "input"),
        (GPU, 0.003, 0.004, 0.009, "input"),
        (GPU, 0.003, 0.004, 0, "arithmetic"),
        (GPU, 0.003, 0.009, 0, "communication"),
        (Setup("gpu", micro_batch_size=8), 0.003, None, 0, "memory"),
    ],
)
def test_the_limit(setup, quarter, together, reading, limit):
    on_four = together and Trial(Setup("gpu", 4), 32, together)
    trials = Trial(setup, 32, 0.01), Trial(GPU, 8, quarter), on_four
    assert limits.limit_of(*trials, reading)[0] == limit


@pytest.mark.parametrize(
    ("spread", "others", "doubt"), [(1.1, 0, 1.1), (1.1, 1, 4), (1, -0.1, 1), (1, 2, 100)]
)
def test_doubt_by_hand(spread, others, doubt):
    assert doubt_of(spread, others, total=2) == pytest.approx(doubt)


@pytest.mark.parametrize(
    ("doubts", "limit", "repeats"),
    [([1.1], "arithmetic", 0), ([4, 5, 1], "overhead", 2), ([4, 4, 4, 4], "unclear", 3)],
)
def test_a_noisy_trial_is_repeated_and_gives_no_verdict(doubts, limit, repeats):
    """Beside other work, a step of 3 ms takes 10, which looks like arithmetic."""
    trials = [Trial(GPU, 32, 0.003 if each == 1 else 0.01, doubt=each) for each in doubts]
    later = iter(trials[1:])
    bench = types.SimpleNamespace(run=lambda *_: next(later))
    sample = types.SimpleNamespace(seconds=0, batch_size=32)
    searching = search._Search(bench, sample, time.monotonic() + 1e6, None, verbose=False)
    assert searching._limit([trials[0], Trial(GPU, 8, 0.003), None])[0] == limit
    assert searching._trials == trials[1 : 1 + repeats]


def test_the_largest_micro_batch_by_hand():
    trials = Trial(GPU, 32, peak_bytes=420), Trial(GPU, 8, peak_bytes=180)
    # 100 bytes, and 10 for each row. Four fifths of the memory take 150 rows.
    assert limits.largest_micro_batch(*trials, memory=2000, most=999) == 128


def test_projections_by_hand():
    two, *_, most = project(True, 32, 0.01, 0, gradient_bytes=10**8, noise_scale=32)
    assert two.examples_per_second == pytest.approx(64 / (0.01 + 0.01 + 40e-6))
    assert two.useful_speedup == pytest.approx(two.speedup * 2 / 3)
    assert (most.devices, most.batch_size) == (256, 8192) and most.useful_speedup < 0.2


def test_a_known_network_sets_the_rate_and_adds_its_delay_between_machines():
    figures, network = (32, 0.01, 0, 10**6, None), Link(1e8, 0.002)
    two, *_ = project(False, *figures, network)
    assert two.examples_per_second == pytest.approx(64 / (0.01 + 0.01 + 2 * 0.0025))
    known, assumed = project(True, *figures, network), project(True, *figures)
    assert known[:3] == assumed[:3] and known[3].speedup < assumed[3].speedup


def test_the_noise_scale_of_a_known_gradient():
    """A row's gradient is its `x`, with a mean of 1 and a variance of 25."""
    x = 1 + 5 * normal(64 * 16, 1)
    setup = Setup("cpu")
    model = setup.build(lambda: one_weight(keras.optimizers.SGD(0.0)))
    scale = measure_noise_scale(model, setup, take_sample((x, x), 16, 1), steps=1)
    assert scale == pytest.approx(x.var() / x.mean() ** 2, rel=0.3)


def test_a_sample_keeps_groups_and_short_batches():
    rows = np.arange(44)
    sample = take_sample(tfdist.data.from_arrays((rows, rows), 16, groups=2), None, 1)
    assert [len(x) for x, _ in sample.batches] == [16, 16, 12] and sample.seconds == 0
    smaller = np.concatenate([x for x, _ in sample.as_input(4).dataset()]).reshape(-1, 2)
    assert len(smaller) == 5 and (smaller == smaller[:, :1] // 2 * 2 + [0, 1]).all()


class FakeIsolation:
    isolated = True

    def __init__(self, *_):
        self.close = lambda: None

    def run(self, setup, rows, *_):
        if (setup.micro_batch_size or rows // setup.replicas) > 4:
            return Trial(setup, rows, problem="out of memory", out_of_memory=True)
        step = rows / 100 / setup.replicas / (2 if setup.precision else 1)
        return Trial(setup, rows, step, start_seconds=100 * setup.replicas)


@pytest.mark.parametrize(("epochs", "replicas"), [(None, 4), (1, 1)])
def test_the_search_halves_what_does_not_fit_and_counts_compiling(monkeypatch, epochs, replicas):
    monkeypatch.setattr(search, "Isolation", FakeIsolation)
    monkeypatch.setattr(search, "_lower_precision", lambda _: "mixed_bfloat16")
    data = regression_data(64)
    advice = tfdist.advise(mlp, data, epochs=epochs)
    assert (advice.limit, advice.largest_micro_batch) == ("memory", 4)
    assert (advice.best.replicas, advice.best.micro_batch_size) == (replicas, 4)
    names = {"keras": keras, "tfdist": tfdist, "mlp": mlp, "data": data}
    exec(advice.code.replace("batch_size=32", "batch_size=32, verbose=0"), names)
    assert names["model"].distribute_strategy.num_replicas_in_sync == replicas
    assert names["model"].dtype_policy.name == (advice.best.precision or "float32")


@pytest.mark.slow
@pytest.mark.processes
def test_a_crash_in_one_trial_costs_only_that_trial(capsys, monkeypatch):
    monkeypatch.setattr(search, "_MOST_REPEATS", 0)  # Other tests keep the machine busy.

    def build():
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            os.abort()
        return compiled(layers.Dense(2))

    before = random.getstate()
    advice = tfdist.advise(build, tf.data.Dataset.from_tensor_slices(regression_data()).batch(8))
    problems = {trial.setup.replicas: trial.problem for trial in advice.trials if trial.problem}
    assert problems == {4: "its process was ended by signal 6 (Aborted)"}
    assert advice.trials[0].gradient_bytes == 40 and advice.trials[-1].setup.xla is False
    said = " ".join(str(advice).split())  # The report wraps its lines.
    assert advice.memory.startswith("Besides activations") and advice.memory in said
    assert "Projected, not measured" in capsys.readouterr().out and random.getstate() == before


@pytest.mark.processes
@pytest.mark.slow
def test_the_budget_and_the_builders_own_error():
    with pytest.raises(RuntimeError, match="Raise max_seconds"):
        tfdist.advise(lambda: threading.Event().wait(), regression_data(), max_seconds=1)
    with pytest.raises(RuntimeError, match="build_model returned None"):
        tfdist.advise(lambda: None, regression_data(), batch_size=2)


def test_in_this_process_it_leaves_the_users_model_and_generators_alone(monkeypatch, caplog):
    monkeypatch.setattr(search, "best_devices", lambda: ["/device:CPU:0"])
    monkeypatch.setattr(isolation, "_holds_gpu_memory", lambda: False)
    monkeypatch.setattr(search, "_MOST_REPEATS", 0)  # Other tests keep the machine busy.
    own, lock = mlp(), threading.Lock()
    before = random.getstate(), keras.config.dtype_policy()
    advice = tfdist.advise(lambda: lock and mlp(), regression_data(), batch_size=3)
    assert "The trials run in this process" in caplog.text and advice.useful_batch_size
    assert (random.getstate(), keras.config.dtype_policy()) == before
    with pytest.raises(ValueError, match="a model that existed"):
        tfdist.advise(lambda: lock and own, regression_data(), batch_size=3)
    assert advice.code in str(advice).replace("\n    ", "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (mlp(), regression_data()), "Pass a function"),
        (lambda: (mlp, iter([regression_data()])), "would use up"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(TypeError, match=message):
        tfdist.advise(*arguments())
