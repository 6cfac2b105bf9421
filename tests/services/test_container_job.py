"""The Kubernetes Job's own command, variables and job file, run as processes that share only a bucket."""

import json
import os
import subprocess

import pyarrow.parquet as pq
import pytest
import yaml

from support.buckets import s3_bucket
from support.deployed import ROOT, poll
from support.fake_vllm import FakeVllm
from support.processes import BIN

pytestmark = pytest.mark.services

IN_FLIGHT = 2048
"""The vllm engine's default."""


def start_pod(root, bucket, vllm):
    """Each volume becomes a new folder under `root`, and `vllm` is on PATH as it is in the image."""
    config, job = yaml.safe_load_all((ROOT / "deployments" / "kubernetes" / "job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for path in mounts.values():
        (root / path[1:]).mkdir(parents=True)
    for name, text in config["data"].items():
        (root / mounts["job"][1:] / name).write_text(text.replace("s3://my-bucket", bucket.url))

    def inside(word):
        return f"{root}{word}" if word.startswith(tuple(mounts.values())) else word

    env = {name: value for name, value in os.environ.items() if name not in ("PREFECT_API_URL", "PREFECT_HOME")}
    env |= bucket.env | {variable["name"]: inside(variable["value"]) for variable in container["env"]}
    env["PATH"] = os.pathsep.join([os.path.dirname(vllm.env["ROWMILL_VLLM"]), str(BIN), env["PATH"]])
    command = list(map(inside, container["command"]))
    return subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_replaced_pod_resumes_from_the_bucket(tmp_path):
    texts = [f"review {number}" for number in range(4000)]
    texts[2500] += " HANG"
    vllm = FakeVllm(tmp_path / "vllm")
    with s3_bucket(tmp_path) as bucket:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        bucket.fs.pipe_file(f"{bucket.url}/reviews.jsonl", lines.encode())

        with start_pod(tmp_path / "first", bucket, vllm) as pod:
            try:
                poll(lambda: pod.poll() is not None or any("HANG" in prompt for prompt in vllm.prompts))
                assert pod.poll() is None, pod.stderr.read()
                answered = next(number for number, prompt in enumerate(vllm.prompts) if "HANG" in prompt)
                # Once hung requests fill the window, every earlier answer has arrived, and the stop must store it.
                poll(lambda: len(vllm.prompts) == answered + IN_FLIGHT, what="a full window")
            finally:
                pod.terminate()
            _, said = pod.communicate()
        assert pod.returncode == 1 and "Stopped" in said, said
        assert not vllm.living()
        before = vllm.prompts

        with start_pod(tmp_path / "second", bucket, vllm) as pod:
            printed, said = pod.communicate()
        assert pod.returncode == 0, said
        assert json.loads(printed)["rows"]["reused"] == answered > 0
        assert not set(vllm.prompts[len(before) :]) & set(before[:answered])
        with bucket.fs.open(f"{bucket.url}/out/replies.parquet") as file:
            answers = pq.read_table(file)["output"].to_pylist()
        assert answers == [f"echo Answer this review in one sentence: {text}" for text in texts]
        names = [path.rpartition("/")[2] for path in bucket.fs.glob(f"{bucket.url}/out/*.html")]
        assert names == ["replies.parquet.report.html"]
