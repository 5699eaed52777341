"""Transforms of whole functions."""
