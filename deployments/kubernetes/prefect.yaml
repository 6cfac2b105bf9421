# Each run gets a pod with a GPU. It needs a Prefect Kubernetes worker in the cluster, for the pool rowmill-gpu.
#   prefect work-pool create rowmill-gpu --type kubernetes --base-job-template deployments/kubernetes/work-pool.json
#   prefect deploy --all --prefect-file deployments/kubernetes/prefect.yaml
name: rowmill

# The code is in the image, so there is nothing to fetch.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: /work}

definitions:
  gpu: &gpu
    name: rowmill-gpu
    job_variables:
      image: registry.example.com/rowmill:0.1.0
      gpus: 1

deployments:
  - name: gpu-on-demand
    description: Run a job on a GPU. Its file, input and output must be in a bucket.
    entrypoint: rowmill.flows.infer_job_file
    work_pool: *gpu

  - name: gpu-nightly
    description: Each night, asks for the new and changed rows on a GPU.
    entrypoint: rowmill.flows.infer_job_file
    parameters: {job_file: "s3://my-bucket/jobs/nightly.yaml"}
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: *gpu
