"""The public tensor functions: each checks and normalises its arguments once, then calls a backend."""
