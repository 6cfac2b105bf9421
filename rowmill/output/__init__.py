"""From a table to a published dataset."""
