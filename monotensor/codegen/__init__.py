"""Graph and target in, code out: passes, fusion, the memory plan, loop IR and renderers."""
