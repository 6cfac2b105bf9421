"""The command lines of batchelor and infer.py, for people who come from them."""
