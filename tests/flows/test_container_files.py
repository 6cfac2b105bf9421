"""No container engine is needed: the files are held to their schemas, and to each other."""

import json
import tomllib

import dockerfile
import kubernetes_validate
import pytest
import yaml
from prefect.utilities.templating import apply_values

from rowmill import BadJob, InputRefused, Job, OutputRejected
from support.deployed import ROOT

KUBERNETES = ROOT / "deployments" / "kubernetes"
VERSION = kubernetes_validate.latest_version()


def test_the_kubernetes_job_fits_its_schema_and_gives_up_only_on_lasting_errors():
    config, job = yaml.safe_load_all((KUBERNETES / "job.yaml").read_text())
    for resource in (config, job):
        kubernetes_validate.validate(resource, VERSION, strict=True)
    assert Job(**yaml.safe_load(config["data"]["job.yaml"])).store.startswith("s3://")
    lasting = job["spec"]["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
    assert lasting == [BadJob.exit_code, InputRefused.exit_code, OutputRejected.exit_code]
    job["spec"]["template"]["spec"]["toleration"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, VERSION, strict=True)


def test_each_gpu_deployment_makes_a_valid_job_with_a_gpu():
    pool = json.loads((KUBERNETES / "work-pool.json").read_text())
    variables = pool["variables"]["properties"]
    defaults = {name: variable["default"] for name, variable in variables.items() if "default" in variable}
    deployments = yaml.safe_load((KUBERNETES / "prefect.yaml").read_text())["deployments"]
    for given in (deployment["work_pool"]["job_variables"] for deployment in deployments):
        assert set(given) <= set(variables)
        job = apply_values(pool["job_configuration"]["job_manifest"], defaults | given)
        pod = job["spec"]["template"]["spec"]
        # Prefect's worker insists on these two here, where Kubernetes ignores them.
        assert (pod.pop("parallelism"), pod.pop("completions")) == (1, 1)
        kubernetes_validate.validate(job, VERSION, strict=True)
        assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_the_dockerfile_parses_and_copies_all_that_the_package_needs():
    steps = dockerfile.parse_file(str(ROOT / "deployments" / "Dockerfile"))
    assert {step.cmd.lower() for step in steps} <= {name.lower() for name in dockerfile.all_cmds()}
    copied = {source for step in steps if step.cmd.upper() == "COPY" for source in step.value[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert copied >= {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    let_in = (ROOT / "deployments" / "Dockerfile.dockerignore").read_text().split()
    assert all((ROOT / source).exists() and f"!{source}" in let_in for source in copied)


def test_the_nightly_deployments_job_is_valid():
    deployments = {one["name"]: one for one in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]}
    job = Job.from_file(ROOT / deployments["nightly"]["parameters"]["job_file"])
    assert (ROOT / job.input).exists()
