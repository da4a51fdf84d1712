import dataclasses
import importlib.util
import json
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from benchmarks import floor, kernels, report
from benchmarks.peers import PEERS, trials_of
from benchmarks.trial import Trial, run
from benchmarks.turns import fault_in, records_of
from benchmarks.workloads import GROUPS, WORKLOADS
from tests.support import python


@pytest.mark.processes
@pytest.mark.slow
def test_both_sides_run_and_a_ratio_is_printed():
    options = "--models=tiny", "--setups=two-devices", "--peers=stock,loop", "--steps=100"
    result = python("-m", "benchmarks", *options)
    rows = result.stdout.splitlines()[1:-1]
    assert result.returncode == 0 and [row.split()[0] for row in rows] == [
        "tfdist",
        "stock",
        "loop",
    ]
    assert all("tfdist is" in row and "400 updates" in row for row in rows)


@pytest.mark.processes
@pytest.mark.slow
def test_contenders_that_start_at_once_time_evaluate_and_predict_too(tmp_path):
    options = "--models=tiny", "--setups=one-device", "--peers=stock", "--steps=100"
    file = tmp_path / "figures.jsonl"
    options += "--at_once", "--also=evaluate,predict", f"--json={file}"
    result = python("-m", "benchmarks", *options)
    assert [row.split()[:2] for row in result.stdout.splitlines()[1:-3]] == [
        [name, task] for name in ("tfdist", "stock") for task in ("fit", "evaluate", "predict")
    ]
    assert result.stdout.count("(shared)") == len(file.read_text().splitlines()) == 2
    assert python("-m", "benchmarks.report", str(file)).stdout.startswith(result.stdout)


@pytest.mark.processes
@pytest.mark.slow
def test_a_trial_that_takes_too_long_is_recorded_as_failed():
    trials = [Trial("tfdist", "tiny", "one-device", "float32", waits_for_turn=w) for w in (1, 0)]
    assert [each["failure"] for each in records_of(trials, 0.2)] == ["no result in 0.2 s"] * 2


@pytest.mark.processes
@pytest.mark.slow
def test_a_trial_that_lacks_memory_beside_others_runs_again_alone(tmp_path, monkeypatch):
    result = {"updates": 1, "expected_updates": 1, "losses": [2, 1]}
    child = tmp_path / "python"
    child.write_text(
        "#!/bin/sh\n"
        """case "$3" in *true*) echo 'RuntimeError: out of memory' >&2; exit 1;; esac\n"""
        f"echo 'RESULT {json.dumps(result)}'\n"
    )
    child.chmod(0o700)
    monkeypatch.setattr("sys.executable", str(child))
    [record] = records_of([Trial("tuned", "tiny", "one-device", "", waits_for_turn=True)], 60)
    assert record["losses"] == [2, 1] and not record["waits_for_turn"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan", "vae", "small-varying", "cnn-callback", "cnn-dataset"])
def test_each_kind_of_step_and_feed_makes_the_expected_updates(name, monkeypatch):
    monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], batch_size=4))
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    [trial] = trials_of("tuned/no-xla", name, "one-device", steps=3, later_tasks=["predict"])
    result = run(trial)
    assert result["updates"] == result["expected_updates"] == 12
    assert list(result["rows_per_second"]) == ["fit", "predict"]


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the extra `pytorch`")
def test_pytorch_has_a_twin_of_each_real_workload_and_leaves_tensorflow_alone():
    program = """
import sys
from benchmarks import trial, workloads
from benchmarks.pytorch.contender import TWINS
assert list(TWINS) == [*workloads.REAL, "wide-mlp"]
assert trial.run(trial.Trial("torch", "cnn-dataset", "one-device", "float32", 2))["updates"] == 8
assert "tensorflow" not in sys.modules
"""
    assert python("-c", program).returncode == 0


@pytest.mark.processes
@pytest.mark.slow
def test_a_limited_link_is_timed_beside_its_projection():
    options = "--peers", "--steps=3", "--gigabits=1", "--milliseconds=1"
    result = python("-m", "benchmarks.links", *options, timeout=600)
    if "UnavailableError" in result.stderr:
        pytest.skip(result.stderr.splitlines()[-1])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "25.2 MB of gradients, on 1.00 Gbit/s with a delay of 1 ms" in result.stdout
    assert "as advise projects it" in result.stdout and "% of the sending" in result.stdout


@pytest.mark.processes
@pytest.mark.slow
def test_memory_is_counted_for_each_weight_and_replica():
    printed = python("-m", "benchmarks.memory", "--devices=2", "--weights=3").stdout
    assert printed.startswith("3.0M weights on 2 replicas")
    assert float(printed.split(", ")[1].split()[0]) > 4  # A weight's own bytes.


def test_peers_run_only_the_variants_that_suit_a_workload():
    def options(workload):
        trials = (trial for peer in PEERS for trial in trials_of(peer, workload, "one-device"))
        return {f"{each.contender}/{each.variant}": each.compile_options for each in trials}

    assert [len(GROUPS[name]) for name in ("real", "untuned")] == [11, 4]
    on_tensorflow = ["stock/", "tuned/no-xla", "auto-jit/"]
    on_torch = ["torch/", "torch-compile/default", "torch-compile/graphs"]
    assert list(options("large-lookups")) == on_tensorflow + on_torch
    assert list(options("gru")) == [*on_tensorflow, "jax/"]
    assert "steps_per_execution" in options("cnn-dataset")["tuned/xla"]
    for workload in ("cnn-callback", "varying-lengths"):
        assert options(workload)["tuned/xla"] == {"jit_compile": True}


def test_a_workload_has_its_own_precision_unless_one_is_given():
    [own] = trials_of("tuned/xla", "bert", "one-device")
    [given] = trials_of("tuned/xla", "bert", "one-device", precision="float32")
    assert (own.precision, given.precision) == ("mixed_bfloat16", "float32")


def test_varying_batches_are_padded_only_to_their_own_longest_row():
    batches = [x for x, _ in WORKLOADS["varying-lengths"].data(5)]
    assert sorted(x.shape for x in batches) == [(32, n) for n in (40, 80, 120, 160, 200)]
    assert all(x[:, -1].any() and not x[:, -1].all() for x in batches)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["small-varying", "encoder-decoder"])
def test_padding_does_not_reach_the_results_of_the_masked_models(name):
    workload = WORKLOADS[name]
    model, data = workload.model(keras), workload.data(1)
    x = data[0][0] if workload.feed == "batches" else data[0]
    before = model(x)
    for layer in model.layers:
        if isinstance(layer, keras.layers.Embedding):
            layer.embeddings.value[0].assign(np.arange(layer.output_dim, dtype="float32"))
    real = x["target"] > 0 if isinstance(x, dict) else slice(None)
    np.testing.assert_allclose(model(x).numpy()[real], before.numpy()[real], atol=1e-4)


def test_ratios_are_to_the_best_peer_and_a_failure_gives_none(capsys):
    def record(workload, contender, rate, **more):
        trial = dataclasses.asdict(Trial(contender, workload, "one-device", "float32"))
        figures = {"device": "GPU", "first_epoch_seconds": 3, "peak_bytes": 2e9, "updates": 8}
        rates = {"fit": [rate, rate / 2, rate * 3]}
        return {**trial, **figures, "rows_per_second": rates, "losses": [2, 1], **more}

    first = [record("a", "tfdist", 800), record("a", "torch", 100), record("a", "stock", 50)]
    first.append(record("a", "jax", 900, failure="did not learn"))
    others = [record("b", "tfdist", 50), record("b", "torch", 100), record("c", "torch", 100)]
    report.print_workload(first)
    report.print_means(first + others)
    printed = capsys.readouterr().out
    assert "800 rows/s (400 to 2,400)" in printed and "peak  2.00 GB" in printed
    assert "tfdist is 8.00x torch" in printed
    assert "2.00x the best peer, over 2 of 3 workloads" in printed


def test_the_costliest_kernels_are_listed_for_each_step():
    spans = [("small", 0, 1), ("large", 1, 4), ("large", 4, 7), ("MemcpyH2D", 7, 20)]
    events = [SimpleNamespace(name=n, start_ns=a * 1e6, end_ns=b * 1e6) for n, a, b in spans]
    plane = SimpleNamespace(name="/device:GPU:0", lines=[SimpleNamespace(events=events)])
    lines = kernels.summary(SimpleNamespace(planes=[plane]), steps=2).splitlines()
    assert [line.split() for line in lines[-2:]] == [
        ["3.000", "ms", "1.0", "large"],
        ["0.500", "ms", "0.5", "small"],
    ]


def test_a_side_that_skips_work_or_does_not_learn_gets_no_ratio():
    good = {"updates": 8, "expected_updates": 8, "losses": [2.0, 1.5, 1.0]}
    assert fault_in(good) is None
    assert fault_in({**good, "updates": 7}) == "7 updates, not 8"
    assert "did not learn" in fault_in({**good, "losses": [2.0, 1.5, float("nan")]})


def test_the_floor_counts_each_product_forwards_and_backwards():
    # The first layer has no gradient for its input.
    first, later = 26 * 26 * 9 * 32, 11 * 11 * 9 * 32 * 64 + 5 * 5 * 64 * 10
    operations = sum(count for count, _ in floor.costs(WORKLOADS["cnn"]))
    assert operations == 2 * 128 * (2 * first + 3 * later)
