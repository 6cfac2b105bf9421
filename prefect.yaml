# `make ui` deploys these on this machine. On your own server:
#   prefect work-pool create rowmill --type process && prefect deploy --all && prefect worker start --pool rowmill
# For GPU workers on Kubernetes, see deployments/kubernetes/prefect.yaml.
name: rowmill

deployments:
  - name: on-demand
    description: Run a job file with any of its fields overridden, or fill in a job without one.
    entrypoint: rowmill.flows.infer_job_file
    work_pool: {name: rowmill}

  - name: nightly
    description: Each night, asks for the new and changed rows and publishes a dated output.
    entrypoint: rowmill.flows.infer_job_file
    parameters: {job_file: deployments/nightly.yaml}
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    # A run that is due waits for the one before it.
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: rowmill}

  - name: every-field
    description: A form with every field of a job, and no job file.
    entrypoint: rowmill.flows.infer_dataset
    work_pool: {name: rowmill}
