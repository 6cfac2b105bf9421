# One run on one GPU, with no Prefect server. The answers are in the bucket, so a new pod goes on where the last stopped.
#   kubectl create secret generic rowmill --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply --filename deployments/kubernetes/job.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: rowmill-job
data:
  job.yaml: |
    input: s3://my-bucket/reviews.jsonl
    output: s3://my-bucket/out/replies.parquet
    store: s3://my-bucket/store
    engine: vllm
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    prompt: "Answer this review in one sentence: {{ text }}"
    sampling: {max_tokens: 48}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rowmill
spec:
  backoffLimit: 4
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # An eviction or a preemption uses up no attempt.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # A bad job, refused input or rejected output would only end the same way again.
      - action: FailJob
        onExitCodes: {containerName: rowmill, operator: In, values: [2, 3, 4]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 30
      # Rowmill is then not process 1, and the processes that vLLM leaves behind are reaped.
      shareProcessNamespace: true
      # A Service named vllm would set VLLM_PORT, which vLLM takes as its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: rowmill
          image: registry.example.com/rowmill:0.1.0
          command: [rowmill, run, /etc/rowmill/job.yaml, --json]
          env:
            - {name: TMPDIR, value: /scratch}
            - {name: PREFECT_HOME, value: /scratch/prefect}
          envFrom:
            # Also the place for AWS_ENDPOINT_URL and HF_TOKEN. Leave it out where the pod has an identity of its own.
            - secretRef: {name: rowmill, optional: true}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: job, mountPath: /etc/rowmill, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: job, configMap: {name: rowmill-job}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
