"""Spreads a plan's chunks over engine replicas on a Ray cluster. Importing it does not import Ray."""

from rowmill.cluster.sizing import check_job

__all__ = ["check_job"]
