"""Spreads a plan's chunks over engine replicas on a Ray cluster. Importing it does not import Ray."""

from rowmill.executors.ray.sizing import check_job

__all__ = ["check_job"]
