"""What an artifact is built for: a target, perhaps one chip of it, and the memory that it must fit."""

from dataclasses import dataclass
from functools import cached_property

from monotensor.artifacts.chips import for_chip
from monotensor.artifacts.processor import checkable
from monotensor.codegen.kernels.kinds import Product
from monotensor.codegen.plan import Plan
from monotensor.codegen.target import Target, for_products, host_target, platform_of, variants
from monotensor.runtime.errors import OptionError


def default_target() -> str:
    """Any CPU of this platform, because the machines that run a program differ from the one that builds it."""
    return platform_of(host_target())


@dataclass(frozen=True)
class Deployment:
    target: str
    cpu: str | None = None
    features: str | None = None
    max_ram: int | None = None
    max_flash: int | None = None

    def __post_init__(self) -> None:
        for name, limit in (("max_ram", self.max_ram), ("max_flash", self.max_flash)):
            if limit is not None and (type(limit) is not int or limit < 0):
                raise OptionError(f"{name} must be a number of bytes, not {limit!r}")

    @cached_property
    def variants(self) -> tuple[Target, ...]:
        """The instruction sets that the artifact holds, best first."""
        found = variants(self.target)
        if self.cpu is not None or self.features is not None:
            return (for_chip(self.target, self.cpu, self.features),)
        return tuple(map(checkable, found)) if self.target == "native" else found

    def variants_for(self, plan: Plan) -> tuple[Target, ...]:
        """Those for one program. For a whole platform, narrow products add the CPUs that have instructions for them."""
        if self.target != self.platform or (self.cpu, self.features) != (None, None):
            return self.variants
        products = [x.kernel for entry in plan.entries for x in entry.launches if isinstance(x.kernel, Product)]
        return for_products(self.variants, {part.dtype.name for x in products for part in x.left.parts})

    @property
    def platform(self) -> str:
        return platform_of(self.variants[0])
