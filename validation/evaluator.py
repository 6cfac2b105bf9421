"""Great Expectations on one frame at a time, without a data context: nothing is shared, drawn or sent anywhere."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.execution_engine.pandas_batch_data import PandasBatchData
from great_expectations.validator.metric_configuration import MetricConfiguration
from great_expectations.validator.metrics_calculator import MetricsCalculator


class Evaluator:
    """`known` gives metrics of the whole table by name, such as column.mean, in place of the frame's own."""

    def __init__(self, expectation: Any, known: Mapping[str, Any] | None = None) -> None:
        self._expectation = expectation
        self._known = known or {}
        self._engine = PandasExecutionEngine(caching=False)

    def verdict(self, frame: pd.DataFrame, result_format: str = "BASIC") -> tuple[bool, dict[str, Any]]:
        self._load(frame)
        settings = {"result_format": result_format}
        needs = self._expectation.get_validation_dependencies(self._engine, dict(settings))
        metrics: dict[Any, Any] = {}
        for metric in self._linked(needs.get_metric_configurations()):
            self._resolve(metric, metrics)
        result = self._expectation.metrics_validate(metrics, settings, self._engine)
        return bool(result.success), result.result

    def unexpected(self, frame: pd.DataFrame) -> tuple[int, np.ndarray[Any, Any]]:
        """For a row-wise expectation: how many rows it judges, and the positions of those that break it."""
        self._load(frame)
        needs = self._expectation.get_validation_dependencies(self._engine, {"result_format": "BOOLEAN_ONLY"})
        (count,) = self._linked([needs.get_metric_configuration(f"{self._expectation.map_metric}.unexpected_count")])
        broken = pd.Series(self._resolve(count.metric_dependencies["unexpected_condition"], {})[0])
        return len(broken), broken.index.to_numpy()[broken.to_numpy(dtype=bool)]

    def metric(self, frame: pd.DataFrame, name: str, **kwargs: Any) -> Any:
        self._load(frame)
        (metric,) = self._linked([MetricConfiguration(name, {"column": self._expectation.column}, kwargs)])
        return self._resolve(metric, {})

    def _load(self, frame: pd.DataFrame) -> None:
        self._engine.load_batch_data("frame", PandasBatchData(self._engine, frame.reset_index(drop=True)))

    def _linked(self, metrics: list[Any]) -> list[Any]:
        # Building the graph fills in each metric's dependencies.
        MetricsCalculator(self._engine, show_progress_bars=False).build_metric_dependency_graph(metrics)
        return metrics

    def _resolve(self, metric: Any, resolved: dict[Any, Any]) -> Any:
        if metric.metric_name in self._known:
            resolved[metric.id] = self._known[metric.metric_name]
        if metric.id not in resolved:
            for dependency in metric.metric_dependencies.values():
                self._resolve(dependency, resolved)
            resolved.update(self._engine.resolve_metrics([metric], resolved, {}))
        return resolved[metric.id]
