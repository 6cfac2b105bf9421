from pathlib import Path

import joblib

model = joblib.load(Path(__file__).parent / "out" / "model.joblib")


def predict(frame):
    return {"label": model.predict(frame), "risk": model.predict_proba(frame)[:, 0]}
