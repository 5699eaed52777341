"""The other array libraries, for the tests that need one."""

from importlib import import_module
from importlib.util import find_spec

from tests.needs import need


def library(name):
    need(find_spec(name), f"{name} is not installed")
    module = import_module(name)
    if name == "torch":
        module.set_num_threads(1)
    if name == "jax":  # it compiles each operation at each shape
        module.config.update("jax_disable_most_optimizations", True)
    return module
