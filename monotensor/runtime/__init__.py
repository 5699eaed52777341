"""Calls a compiled program. Imports only NumPy, and only relatively, because artifacts carry a copy.

What an artifact loads on the CPU avoids `pathlib` and `hashlib`, whose imports would double its time to start.
"""
