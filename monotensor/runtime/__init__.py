"""Calls a compiled program. Imports only NumPy, and only relatively, because artifacts carry a copy."""
