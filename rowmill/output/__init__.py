"""From stored answers to a published dataset."""
