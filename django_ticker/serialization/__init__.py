"""Converts arguments and results to and from JSON, according to a signature."""
