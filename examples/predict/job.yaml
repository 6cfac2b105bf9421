# Asks a scikit-learn model on MLServer.
# In an environment of its own:  pip install mlserver mlserver-sklearn
#   python examples/predict/train.py examples/predict/out/server && mlserver start examples/predict/out/server
# Then:  rowmill run examples/predict/job.yaml
input: customers.csv
output: out/churn.csv
mode: predict
url: http://127.0.0.1:8080
model: churn
tensors:
  columns: [months, monthly_fee, support_calls]  # in the order in which the model was trained
  outputs: [predict, predict_proba]
checks:
  max_failed_fraction: 0.1  # customer 7 has no fee, and this model takes no NaN
