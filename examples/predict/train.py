"""Trains a small model on made-up customers, and writes a folder that `mlserver start` serves."""

import json
import sys
from pathlib import Path

import joblib
import numpy as np
from sklearn.linear_model import LogisticRegression

chance = np.random.default_rng(0)
months, fee, calls = chance.integers(1, 60, 500), chance.uniform(10, 100, 500), chance.poisson(2, 500)
leaves = calls + fee / 30 - months / 10 + chance.normal(size=500) > 1
model = LogisticRegression(max_iter=1000).fit(
    np.column_stack([months, fee, calls]), np.where(leaves, "leaves", "stays")
)

server = Path(sys.argv[1])
(server / "churn").mkdir(parents=True, exist_ok=True)
joblib.dump(model, server / "churn" / "model.joblib")
settings = {
    "name": "churn",
    "implementation": "mlserver_sklearn.SKLearnModel",
    "inputs": [{"name": "features", "datatype": "FP64", "shape": [-1, 3]}],
    "outputs": [
        {"name": "predict", "datatype": "BYTES", "shape": [-1, 1]},
        {"name": "predict_proba", "datatype": "FP64", "shape": [-1, 2]},
    ],
}
(server / "churn" / "model-settings.json").write_text(json.dumps(settings, indent=1))
(server / "settings.json").write_text(json.dumps({"host": "127.0.0.1", "parallel_workers": 0, "debug": False}))
