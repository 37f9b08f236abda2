"""Measurements in the sandbox: `python -m benchmarks [NAME...]`. docs/performance.md gives the figures."""
