"""Generators for the committed CRDs and reference pages."""
