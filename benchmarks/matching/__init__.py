"""`serve_matches` measured: `python -m benchmarks.matching`."""
