"""Reads and writes the files that hold models."""

from monotensor.io.checkpoints import load, save
from monotensor.io.onnx import load_onnx

__all__ = ["load", "load_onnx", "save"]
