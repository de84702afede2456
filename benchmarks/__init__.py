"""Benchmarks beside the peers. `python -m benchmarks [SUITE...]` runs them."""
