"""Benchmarks of tt-model against baselines that run on the same machine. Each group yields `ResultRow`s."""
