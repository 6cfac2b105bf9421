"""The one place where Great Expectations validates a frame."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import great_expectations.expectations as gxe
import pandas as pd
from great_expectations.data_context import EphemeralDataContext, set_context
from great_expectations.data_context.types.base import DataContextConfig, InMemoryStoreBackendDefaults
from great_expectations.exceptions import DataContextRequiredError

# The position of every unexpected row, without the values, which are slow to collect.
POSITIONS = {
    "result_format": "COMPLETE",
    "partial_unexpected_count": 0,
    "exclude_unexpected_values": True,
    "return_unexpected_index_query": False,
}


@dataclass(frozen=True)
class Validation:
    success: bool
    result: dict[str, Any]
    """In the result format that was asked for."""

    @property
    def unexpected_positions(self) -> list[int]:
        positions = self.result["unexpected_index_list"]
        if len(positions) != self.result["unexpected_count"]:
            raise ValueError("Great Expectations listed only some of the unexpected rows")
        return sorted(positions)


class Validator:
    """Validates in a data context of its own, made on first use. Close it afterwards."""

    def __init__(self) -> None:
        self._is_current_context = False

    def validate(self, expectation: Any, frame: pd.DataFrame, result_format: str | dict[str, Any]) -> Validation:
        """Raises ValueError when Great Expectations could not run the expectation."""
        batch = self._batch_definition.get_batch({"dataframe": frame.reset_index(drop=True)})
        outcome = batch.validate(expectation, result_format=result_format)
        # One record for the whole expectation, or one for each metric that failed.
        info = outcome.exception_info
        for record in [info] if "raised_exception" in info else info.values():
            if record["raised_exception"]:
                raise ValueError(record["exception_message"])
        return Validation(bool(outcome.success), outcome.result)

    def close(self) -> None:
        if self._is_current_context:
            set_context(None)

    @cached_property
    def _batch_definition(self) -> Any:
        config = DataContextConfig(
            store_backend_defaults=InMemoryStoreBackendDefaults(),
            progress_bars={"globally": False},
            analytics_enabled=None if "GX_ANALYTICS_ENABLED" in os.environ else False,
        )
        # Not get_context(), which would replace the caller's current context.
        context = EphemeralDataContext(config)
        asset = context.data_sources.add_pandas("rowmill").add_dataframe_asset("table")
        definition = asset.add_batch_definition_whole_dataframe("frame")
        try:
            definition.get_batch({"dataframe": pd.DataFrame()}).validate(gxe.ExpectTableRowCountToEqual(value=0))
        except DataContextRequiredError:
            # It validates only while the process has a current context, whichever that is, and the caller has none.
            set_context(context)
            self._is_current_context = True
        return definition
