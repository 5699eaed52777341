"""Replays a program on a WebGPU device. Imports only NumPy and wgpu, because GPU artifacts carry a copy."""
