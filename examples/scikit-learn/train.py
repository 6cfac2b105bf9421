"""Trains a small model on made-up customers."""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

chance = np.random.default_rng(0)
customers = pd.DataFrame(
    {
        "months": chance.integers(1, 60, 500),
        "monthly_fee": chance.uniform(10, 100, 500),
        "support_calls": chance.poisson(2, 500),
    }
)
leaves = customers.eval("support_calls + monthly_fee / 30 - months / 10") + chance.normal(size=500) > 1
folder = Path(__file__).parent / "out"
folder.mkdir(exist_ok=True)
joblib.dump(
    LogisticRegression(max_iter=1000).fit(customers, np.where(leaves, "leaves", "stays")), folder / "model.joblib"
)
