"""Runs one attempt of a job. Executors, `ticker run --here` and the test helpers share this."""
