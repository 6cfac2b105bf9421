"""Rows that a Python caller holds in memory: read into a table, and given back with their answers.

Each library has one file, with both directions. A new kind of input is a function there and a line in `kinds.py`.
"""
