"""Tensors, the backend contract, state, and the graph that tracing records."""
