"""What holds for a job with a cluster before any cluster is reached."""

import socket
import sys

import pytest

from rowmill import BadJob, errors
from rowmill.executors.ray.sizing import ReplicaSize
from rowmill.job.job import Job
from rowmill.job.job_file import load_job
from rowmill.job.split import engine_settings
from support.slotted_vllm import model_folder


@pytest.fixture
def nowhere(monkeypatch):
    """A cluster's address that nothing answers at. Importing Ray fails too."""
    monkeypatch.setitem(sys.modules, "rowmill.executors.ray.executor", None)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield {"address": f"127.0.0.1:{unused.getsockname()[1]}"}


def test_a_job_whose_answers_are_all_stored_never_loads_ray(run, nowhere):
    run()
    assert run(cluster=nowhere)["rows"]["reused"] == 20


def test_a_missing_ray_extra_is_named(run, nowhere, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: name != "ray")
    with pytest.raises(BadJob, match="`ray` extra"):
        run(cluster=nowhere)


@pytest.mark.parametrize(
    ("options", "cluster", "message"),
    [
        ({"nnodes": 2}, {}, "a replica lives on one node"),
        ({"data_parallel_backend": "ray"}, {}, "a replica lives on one node"),
        ({"tensor_parallel_size": 4}, {"gpus_per_replica": 2}, "parallel sizes in engine_options take 4"),
        ({}, {"forward_env": ["NOT_SET_ANYWHERE"]}, "NOT_SET_ANYWHERE, which is not set"),
    ],
)
def test_a_job_that_no_replica_could_run_is_refused_without_connecting(run, nowhere, options, cluster, message):
    model = model_folder(run.folder / "model")
    with pytest.raises(BadJob, match=message):
        run(url=None, engine="vllm", model=model, engine_options=options, cluster=nowhere | cluster)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"address": "local"}, "ray start --head"),
        ({"address": "127.0.0.1"}, "host:port"),
        ({"address": "ray://127.0.0.1:10001"}, "ray job submit"),
        ({"gpus_per_replica": 1.5}, "fraction only below 1"),
        ({"replica_resources": {"GPU": 1}}, "gpus_per_replica"),
        ({"forward_env": ["KEY=value"]}, "not their values"),
    ],
)
def test_settings_that_ray_would_misread_are_refused(cluster, message):
    with pytest.raises(BadJob, match=message):
        load_job(None, {"input": "in.csv", "model": "m", "cluster": cluster})


NODES = [{"CPU": 4}, {"CPU": 32, "GPU": 8}]


@pytest.mark.parametrize(
    ("engine", "options", "cluster", "resources", "fit"),
    [
        ("vllm", {}, {}, {"GPU": 1, "CPU": 1}, [0, 8]),
        ("vllm", {"tensor-parallel-size": 2, "pipeline_parallel_size": "2"}, {}, {"GPU": 4, "CPU": 1}, [0, 2]),
        ("vllm", {"data_parallel_size": 8}, {}, {"GPU": 8, "CPU": 1}, [0, 1]),
        ("transformers", {}, {}, {"GPU": 1, "CPU": 1}, [0, 8]),
        ("transformers", {}, {"gpus_per_replica": 0.5}, {"GPU": 0.5, "CPU": 1}, [0, 16]),
        ("transformers", {"device": "cpu"}, {}, {"CPU": 4}, [1, 8]),
        ("openai", {}, {}, {"CPU": 1}, [1, 1]),
    ],
)
def test_a_replica_takes_what_its_engine_uses(engine, options, cluster, resources, fit):
    job = Job(input="in.csv", model="m", engine_options=options, cluster=cluster)
    size = ReplicaSize.of(job.cluster, engine, engine_settings(job).given_options, NODES)
    assert size.resources == resources
    assert [size.fit(node) for node in NODES] == fit
