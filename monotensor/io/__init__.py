"""Reads and writes the files that hold models."""

from monotensor.io.checkpoints import load, save

__all__ = ["load", "save"]
