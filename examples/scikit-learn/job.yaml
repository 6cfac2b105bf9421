# Runs a scikit-learn model as a function. It needs scikit-learn, which the extra transformers brings.
#   python examples/scikit-learn/train.py
#   rowmill run examples/scikit-learn/job.yaml
input: customers.csv
output: out/churn.parquet
input_schema: {months: int, monthly_fee: float, support_calls: int}
mode: predict
engine: python
model: churn:predict
engine_options: {files: [out/model.joblib]}  # Its content is in the key, so a new model asks every row again.
tensors: {columns: [months, monthly_fee, support_calls]}
output_column: churn
metrics: {mean_risk: avg(churn.risk)}
checks:
  max_failed_fraction: 0.1  # customer 7 has no fee, and this model takes no NaN
