"""Drives the product from outside, in the sandbox, for the tests and the benchmarks alike."""
