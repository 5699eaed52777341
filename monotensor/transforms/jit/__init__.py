"""`jit`: compiles a function at its first call, and again only when something that it depends on has changed."""

from monotensor.transforms.jit.function import Jitted, jit

__all__ = ["Jitted", "jit"]
