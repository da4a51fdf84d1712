"""Two real processes with each platform's variables, against one process."""

import dataclasses
import json
import os
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.platforms import train
from tests.support import ROOT, assert_close, build_on, dropout_cnn, normal, python
from tfdist.launch.local import started, watch
from tfdist.launch.resources import allot

ARGUMENTS = ["a b", "$HOME", "$(TF_CONFIG)", "$$", "'\"", "--spot", "--", "é", "1e-3", ""]


@pytest.fixture(scope="module")
def alone():
    return train.train(tfdist.one_device("cpu"))


def sagemaker(rank, addresses):
    hosts = ["127.0.0.1", "127.0.0.2"]
    return {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[rank], "TFDIST_PORT": port()}


def slurm(rank, addresses):
    one_node = {"NUM_TASKS": "2", "NODELIST": "127.0.0.[1]", "TASKS_PER_NODE": "2"}
    variables = {f"SLURM_STEP_{name}": value for name, value in one_node.items()}
    return variables | {"SLURM_JOB_ID": str(os.getpid()), "SLURM_PROCID": str(rank)}


def kubeflow(rank, addresses):
    cluster = {"chief": addresses[:1], "worker": addresses[1:], "ps": ["127.0.0.1:1"]}
    task = {"type": ["chief", "worker"][rank], "index": 0}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})}


def port():
    return str(10_000 + 2 * (os.getpid() % 4000))


def assert_both_have(folder, model, arguments):
    for chief in (True, False):
        replicas, seen, weights = json.loads((folder / f"chief-{chief}").read_text())
        assert (replicas, seen) == (2, arguments)
        assert_close(list(map(np.array, weights)), model.get_weights())


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("platform", [sagemaker, slurm, kubeflow])
def test_two_processes(tmp_path, alone, platform):
    allotments, members = allot(2), []
    for rank, allotment in enumerate(allotments):
        told = platform(rank, [each.address for each in allotments])
        environment = allotment.environment | {"TF_CONFIG": "", "PYTHONPATH": str(ROOT)} | told
        late = "sleep 3; " * (rank == {kubeflow: 0, sagemaker: 1}.get(platform))
        command = [
            "sh",
            "-c",
            late + 'exec "$@"',
            "-",
            sys.executable,
            train.__file__,
            str(tmp_path),
        ]
        members.append((command, dataclasses.replace(allotment, environment=environment)))
    with started(members, print, {"CUDA_VISIBLE_DEVICES": "-1"}) as group:
        assert watch(group, timeout=200) is None
    assert_both_have(tmp_path, alone, [])


@pytest.mark.slow
@pytest.mark.processes
def test_a_vertex_job_that_loses_a_worker(tmp_path, alone):
    vertex, folder = ("-m", "tfdist", "vertex"), f"--folder={tmp_path / 'job'}"
    flags = "--image=x/y", "--output=gs://bucket/run", "--machines=2", "--spot", "--"
    assert not python(
        *vertex, "prepare", folder, *flags, train.__file__, tmp_path, *ARGUMENTS
    ).returncode
    result = python(*vertex, "local-run", folder, PYTHONPATH="")
    assert result.returncode == 0, result.stderr
    assert "worker 1 was ended by signal 9" in result.stderr and "Resuming from" in result.stderr
    assert_both_have(tmp_path, alone, ARGUMENTS)

    served = python(
        "-c",
        "import sys; sys.modules['tfdist'] = None; import keras, tensorflow as tf\n"
        "x, saved = tf.ones((1, 4)), tf.saved_model.load(sys.argv[1])\n"
        "loaded = keras.saving.load_model(sys.argv[1] + '/model.keras')\n"
        "(served,) = saved.signatures['serving_default'](x).values()\n"
        "print([y.numpy().tolist() for y in (served, loaded(x))])",
        tmp_path / "job/storage/bucket/run/model",
    )
    assert_close(np.array(json.loads(served.stdout)), np.array([alone(np.ones((1, 4)))] * 2))


@pytest.mark.processes
@pytest.mark.slow
def test_on_vertex_a_worker_that_outlives_another_exits_with_a_code_that_is_retried(tmp_path):
    command = [sys.executable, train.__file__, str(tmp_path)]
    told = {"CLOUD_ML_PROJECT_ID": "0", "AIP_MODEL_DIR": "-", "AIP_CHECKPOINT_DIR": str(tmp_path)}
    environment = told | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "-1"}
    with started([(command, each) for each in allot(2)], print, environment) as (chief, lost):
        assert (lost.process.wait(200), chief.process.wait(200)) == (-9, 134)
        chief.finish_reading(5)
        assert any("OtherWorkerError: Worker 0 lost" in line for line in chief.lines)


def test_export_to_a_remote_folder_from_several_devices(monkeypatch, tmp_path):
    monkeypatch.setenv("AIP_MODEL_DIR", remote := f"ram://{tmp_path.name}/model")
    model, x = build_on(2, dropout_cnn), normal(3, 6, 6, 1)
    with model.distribute_strategy.scope():
        assert tfdist.export(model) == remote
    saved = tf.saved_model.load(remote)
    assert_close(saved.serve(x), tfdist.predict(model, x, verbose=0))
