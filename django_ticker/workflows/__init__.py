"""Builds steps, sequences and groups, and compiles them into job rows."""
