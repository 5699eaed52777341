"""Cuts a graph into kernels, and says what each computes."""
