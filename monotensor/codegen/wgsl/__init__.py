"""The GPU half of the generator: passes, schedules and the WGSL renderer."""
