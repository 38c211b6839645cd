"""Turns the slots of crons into occurrences, and reconciles stored crons with the code."""
