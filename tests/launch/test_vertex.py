"""The real client, against a server on loopback."""

import http.server
import json
import signal
import threading
import urllib.parse
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tfdist.cli import main
from tfdist.machine import installation

types = pytest.importorskip("google.cloud.aiplatform_v1.types")

JOB = "projects/p/locations/r/customJobs/7"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("train.py").write_text(
        "import json, os, sys; print(json.dumps([sys.argv, dict(os.environ)]))"
    )


def prepare(*flags, script=("train.py",)):
    return main(["vertex", "prepare", "--image=r/i:1", "--output=gs://b/o", *flags, "--", *script])


def written():
    return types.CustomJobSpec.from_json(Path("vertex/job.json").read_text())


@pytest.mark.parametrize(
    ("flags", "pools", "needs"),
    [
        ("", [("n1-standard-4", 0, 0, 1)], "tensorflow=="),
        ("--accelerator=t4", [("n1-standard-4", 5, 1, 1)], "tensorflow[and-cuda]=="),
        ("--accelerator=nvidia-v100 --accelerator-count=4", [("n1-standard-4", 3, 4, 1)], "<9.11"),
        (
            "--machine-type=g2-standard-48 --spot --extras=images",
            [("g2-standard-48", 11, 4, 1)],
            "pydicom",
        ),
        (
            "--machine-type=a3-highgpu-8g --accelerator=H100 --machines=3",
            [("a3-highgpu-8g", 13, 8, 1), ("a3-highgpu-8g", 13, 8, 2)],
            "keras==",
        ),
        ("--machine-type=ct5lp-hightpu-4t", [("ct5lp-hightpu-4t", 0, 0, 1)], "tensorflow-tpu"),
        (
            "--machine-type=cloud-tpu --accelerator=tpu-v3",
            [("cloud-tpu", 7, 8, 1)],
            "tensorflow-tpu",
        ),
        (
            "--machine-type=ct5lp-hightpu-4t --tpu-topology=4x4 --base-image=pod",
            [("ct5lp-hightpu-4t", 0, 0, 1)],
            "tensorflow-tpu",
        ),
        (
            "--machine-type=z9-new --accelerator=L4 --accelerator-count=3",
            [("z9-new", 11, 3, 1)],
            "cuda",
        ),
    ],
)
def test_every_job_passes_the_schema(flags, pools, needs, caplog):
    assert prepare(*flags.split()) == 0
    spec = written()
    machines = [(pool.machine_spec, pool.replica_count) for pool in spec.worker_pool_specs]
    assert [
        (m.machine_type, m.accelerator_type, m.accelerator_count, n) for m, n in machines
    ] == pools
    assert (spec.scheduling.strategy.name == "SPOT") == ("--spot" in flags)
    requirements = Path("vertex/requirements.txt").read_text()
    assert needs in requirements and "tensorboard" in requirements.split()
    assert ("is not known here" in caplog.text) == ("z9" in flags)


@pytest.mark.parametrize(
    ("local", "flags", "python"),
    [
        ("3.14", "", "3.14"),
        ("3.15", "", "3.14"),
        ("3.14", "--machine-type=ct5lp-hightpu-4t", "3.13"),
        ("3.12", "--machine-type=ct5lp-hightpu-4t", "3.12"),
    ],
)
def test_the_image_has_a_python_for_which_tensorflow_is_built(monkeypatch, local, flags, python):
    monkeypatch.setattr(installation, "python_version", lambda: Version(local))
    assert prepare(*flags.split()) == 0
    assert Path("vertex/Dockerfile").read_text().startswith(f"FROM python:{python}-slim\n")


def test_the_image_takes_only_those_local_versions_that_fit(monkeypatch):
    local = {"keras": "3.16.0", "numpy": "2.6.0", "tensorflow": "2.22.1"}
    monkeypatch.setattr(installation, "versions", lambda: local)
    assert prepare("--extras=hub") == 0
    lines = Path("vertex/requirements.txt").read_text().split()
    allowed = {each.name: each.specifier for each in map(Requirement, lines)}
    assert "tensorflow==2.22.1" in lines
    assert list(allowed["keras"].filter(["3.15.1", "3.16.0"])) == ["3.16.0"]
    assert list(allowed["numpy"].filter(["2.5.5", "2.6.0"])) == ["2.5.5"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--machine-type=g2-standard-8 --accelerator-count=2",
            "1 of NVIDIA_L4, not 2. g2-standard-24",
        ),
        ("--machine-type=n1-standard-32 --accelerator=T4 --accelerator-count=1", "takes 2 or 4"),
        ("--machine-type=a2-highgpu-1g --accelerator=T4", "takes NVIDIA_TESLA_A100"),
        ("--machine-type=e2-standard-4 --accelerator=T4", "no accelerator"),
        ("--machine-type=z9-new --accelerator=X1", "acceleratorType"),
        ("--machine-type=ct5lp-hightpu-1t --machines=2", "for a TPU just 1"),
        ("--machine-type=ct5lp-hightpu-4t --tpu-topology=4x4", "--base-image"),
        ("--machine-type=a4x-highgpu-4g", "Arm processors"),
        ("--machine-type=ct6e-standard-4t", "runs no TensorFlow"),
        ("--machine-type=ct5lp-hightpu-4t --extras=hub", "overwrite the TPU's build"),
        ("--output=/tmp/o", "gs://BUCKET"),
        ("--folder=.", "did not write"),
    ],
)
def test_what_is_refused_writes_nothing(flags, message, capsys):
    assert prepare(*flags.split()) == 2 and message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_no_credential_is_copied_or_shown(capsys):
    key = json.dumps({"type": "service_account", "private" + "_key": "s3cret"})
    for name in ("key.json", ".env", ".venv/a.py", "env/pyvenv.cfg", "env/a.py", "lib/.b.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(key)
    Path("lib/a.py").touch()
    Path("index.txt").write_text("--index-url https://me:s3cret" + "@index.invalid/simple")
    for _ in range(2):
        assert prepare() == 0
    app = Path("vertex/app")
    taken = {str(p.relative_to(app)) for p in app.rglob("*.*") if "tfdist" not in p.parts}
    assert taken == {"train.py", "lib/a.py"}
    for flag in ("--include=key.json", "--include=.", "--include=.env", "--requirements=index.txt"):
        assert prepare(flag) == 2
    assert prepare(script=["train.py", "--key", key]) == 2
    output = "".join(capsys.readouterr())
    assert output.count("a credential") == 5 and "s3cret" not in output


@pytest.mark.processes
def test_one_replica_here_gets_no_tf_config_and_its_own_error_is_final(capfd):
    assert prepare("--module", script=["train", "--epochs", "a b"]) == 0
    capfd.readouterr()
    assert main(["vertex", "local-run"]) == 0
    arguments, told = json.loads(capfd.readouterr().out.removeprefix("[worker 0] "))
    assert arguments[1:] == ["--epochs", "a b"] and "TF_CONFIG" not in told
    assert told["AIP_CHECKPOINT_DIR"] == f"{Path.cwd()}/vertex/storage/b/o/checkpoints/"
    Path("vertex/app/train.py").write_text("raise SystemExit(3)")
    assert main(["vertex", "local-run"]) == 3 and "again" not in capfd.readouterr().err


@pytest.fixture
def server():
    """Gives each request the next of `replies`: a status and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            assert "Authorization" not in self.headers
            heard.append((self.command, urllib.parse.unquote(self.path), json.loads(body or "{}")))
            status, reply = replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                json.dumps(reply if status == 200 else {"error": {"message": reply}}).encode()
            )

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    heard, replies = [], []

    def run(*arguments, answers):
        replies[:] = answers
        code = main(["vertex", *arguments, f"--endpoint=http://127.0.0.1:{own.server_port}"])
        assert not replies
        return code, heard

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        assert prepare(script=["train.py", "a b", "'\"", "$HOME"]) == 0
        yield run
        own.shutdown()


SUBMIT = "submit", "--project=p", "--region=r"


def state(name, **more):
    return 200, {"name": JOB, "state": f"JOB_STATE_{name}", **more}


def test_a_job_is_followed_through_a_transient_error(server, capsys):
    answers = [state("QUEUED"), state("RUNNING"), (503, "later"), state("SUCCEEDED")]
    code, heard = server(*SUBMIT, answers=answers)
    assert code == 0 and heard[0][1].startswith("/v1/projects/p/locations/r/customJobs?")
    sent = types.CustomJob.from_json(json.dumps(heard[0][2])).job_spec
    assert sent == written()
    assert sent.worker_pool_specs[0].container_spec.args == ["./train.py", "a b", "'\"", "$HOME"]
    assert capsys.readouterr().err.endswith("running\ntfdist vertex: succeeded\n")


@pytest.mark.parametrize(("found", "posts"), [([{"name": JOB}], 1), ([], 2)])
def test_a_submission_that_seems_to_fail_is_not_doubled(server, found, posts):
    answers = [(503, "later"), (200, {"customJobs": found}), *[state("QUEUED")] * (posts - 1)]
    code, heard = server(*SUBMIT, "--no-follow", answers=answers)
    assert code == 0 and [method for method, *_ in heard].count("POST") == posts
    assert heard[0][2]["labels"]["tfdist-submission"] in heard[1][1]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(403, "Permission denied.")], "refused (403): Permission denied. It needs its API"),
        ([(429, "The following quota metrics exceed quota limits: gpus")], "quota limits: gpus"),
        ([state("QUEUED"), state("FAILED", error={"message": "exit 1"})], "failed: exit 1"),
    ],
)
def test_a_refusal_and_a_failed_job(server, capsys, answers, message):
    assert server(*SUBMIT, answers=answers)[0] == 1 and message in capsys.readouterr().err


def test_cancel(server):
    code, heard = server("cancel", JOB, answers=[(200, {})])
    assert code == 0 and heard[0][1].startswith(f"/v1/{JOB}:cancel")
    assert server("cancel", "7", answers=[])[0] == 2
