"""A chaos run: `python -m tests.chaos`."""
