"""`ArrayApi`: tensors as the arrays of a library that follows the array API standard."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar, Self

from numpy.typing import DTypeLike, NDArray

from monotensor.backends.array_api import rules
from monotensor.backends.array_api.standard import Table, standard_table
from monotensor.runtime.errors import BackendError, DTypeError
from monotensor.tensors.backend import Spelling, TableBackend, Typed
from monotensor.tensors.dtypes import ELEMENTS, DType, bfloat16, float16, is_half
from monotensor.tensors.ops import AnyOp
from monotensor.tensors.selection import get_backend, is_shared
from monotensor.tensors.tensor import AnyTensor, Tensor


class ArrayApi(TableBackend):
    """The standard's functions, with our rules where the standard leaves the result open.

    A subclass names its library, and adds to the table what the standard lacks.
    """

    namespace: ClassVar[str]  # the module that has the standard's functions
    array_class: ClassVar[str]  # an attribute of the module that has the backend's name
    needs: ClassVar[tuple[str, ...]] = ("array_api_compat",)  # packages besides that one
    agrees: ClassVar[Collection[str]] = ()  # the operations of `rules.RULES` that the library does our way by itself
    has_bfloat16: ClassVar[bool] = True
    lacks: ClassVar[Mapping[str, Collection[DType]]] = {}  # the element types for which it cannot do an operation
    limits: ClassVar[tuple[str, ...]] = ()  # what else it refuses, in words

    def __init__(self, device: Any = None, float: DTypeLike = "float32") -> None:
        super().__init__(float)
        self.check_held(self.float_dtype)
        try:
            self.library: Any = import_module(self.name)
            self.xp: Any = import_module(self.namespace)
            for package in self.needs:
                import_module(package)
        except ImportError as error:
            hint = f"install it with pip install 'monotensor[{self.name}]'"
            raise BackendError(f"the backend {self.name} cannot import what it needs ({error}); {hint}") from None
        self.native_device = self.find_device(device)
        self.device = self.device_name(self.native_device)
        self._dtypes = {getattr(self.xp, dtype.name): dtype for dtype in ELEMENTS if hasattr(self.xp, dtype.name)}
        self.table = standard_table(self.xp, self.native_device) | self.own_table()

    @classmethod
    def is_available(cls) -> bool:
        return all(find_spec(package) is not None for package in (cls.name, *cls.needs))

    def find_device(self, device: Any) -> Any:
        """The library's own object for a device, which may be given by name. None stands for the default."""
        if device not in (None, "cpu"):
            raise BackendError(f"the backend {self.name} has no devices, so it cannot use {device!r}")
        return None

    def device_name(self, device: Any) -> str:
        """A name that `find_device` takes."""
        return str(device or "cpu")

    @abstractmethod
    def own_table(self) -> Table:
        """At least `erf`, `bitcast`, `view_as_complex` and `scatter`, the last as `rules.scatter` calls it."""

    def wrap(self, native: Any) -> AnyTensor:
        return Tensor(native, self, tuple(native.shape), self.dtype_of(native))

    def dtype_of(self, native: Any) -> DType:
        if native.dtype not in self._dtypes:
            if native.dtype == getattr(self.library, "bfloat16", None):
                return bfloat16()
            raise DTypeError(f"{native.dtype} is not a supported element type; convert the array to float32 first")
        return self._dtypes[native.dtype]

    def from_numpy(self, array: NDArray[Any]) -> AnyTensor:
        self.check_held(array.dtype)
        return self.wrap(self.call(lambda: self.xp.asarray(array.copy(), device=self.native_device)))

    def check_held(self, dtype: DType) -> None:
        if not self.has_bfloat16 and is_half(dtype) and dtype != float16:
            raise BackendError(f"{self.name} has no bfloat16; use float16 or float32, or backend='ndarray'")

    def owns(self, data: object) -> bool:
        return isinstance(data, getattr(self.library, self.array_class))

    def accept(self, data: Any, copy: bool = False) -> AnyTensor | None:
        return self.wrap(data) if self.owns(data) else None  # which suits a library whose arrays never change

    def on(self, device: Any) -> Self:
        """The backend like this one that uses another device."""
        if (name := self.device_name(self.find_device(device))) == self.device:
            return self
        backend: Self = _placed(type(self), name, self.float_dtype)
        return backend

    def place(self, x: AnyTensor, device: Any = None, **options: Any) -> AnyTensor:
        if device is not None:
            return self.on(device).place(x, **options)
        return super().place(x, **options)

    def lift(self, x: AnyTensor) -> AnyTensor:
        if x.backend is self or type(x.backend) is not type(self):
            return super().lift(x)
        return self.wrap(x.native if x.backend.device == self.device else self.call(self.moved, x.native))

    def moved(self, native: Any) -> Any:
        """One of the library's arrays on this backend's device."""
        return import_module("array_api_compat").to_device(native, self.native_device)

    def rule(self, op: AnyOp, *operands: Typed, **attributes: Any) -> rules.Rule | None:
        """The tensor code that stands between an operation and the library's function, if any must."""
        return None if op.name in self.agrees else rules.rule_for(op, *operands, **attributes)

    def spelling(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Spelling | None:
        if "dtype" in attributes:
            self.check_held(attributes["dtype"])
        if operands and operands[0].dtype in self.lacks.get(op.name, ()):
            hint = "convert the tensor with .astype(), or use backend='ndarray'"
            raise BackendError(f"{self.name} cannot do {op} on {operands[0].dtype}; {hint}")
        if not isinstance(op, rules.Bare) and self.rule(op, *operands, **attributes):
            return None
        return super().spelling(op, *operands, **attributes)

    def definition(self, op: AnyOp, *operands: Typed, **attributes: Any) -> Callable[..., AnyTensor] | None:
        rule = None if isinstance(op, rules.Bare) else self.rule(op, *operands, **attributes)
        return rule or super().definition(op, *operands, **attributes)

    def call(self, function: Spelling, *natives: Any) -> Any:
        try:
            return function(*natives)
        except NotImplementedError as error:
            raise BackendError(f"{self} cannot do this ({error}); use another dtype, or backend='ndarray'") from error

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"driver": f"{self.name} {self.library.__version__}"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        if is_shared(self):
            return get_backend, (type(self),)
        return _placed, (type(self), self.device, self.float_dtype)


@cache
def _placed(kind: Callable[..., Any], device: Any, float: DType) -> Any:
    return kind(device, float)
