"""The backends, which own memory and devices and run eager operations and programs."""
