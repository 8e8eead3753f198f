"""Benchmarks against peers. Not installed: run them from a checkout, as in `python -m bench.compare --help`."""
