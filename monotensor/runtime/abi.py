"""What generated code and its callers agree on, besides the status codes.

For entry point `i` of a program whose symbols start with `prefix`, with `word` an integer as wide as a pointer:

    int32 run{i}(weights, state, workspace, pool, word* sizes, void** inputs, void** outputs)
    int32 measure{i}(word* sizes, word* result)      result: the workspace's bytes, then each size of each output
    object call{i}(context, inputs, outputs)         a CPython builtin; `outputs` is a tuple or None

The weights, state and workspace are aligned to 64 bytes. `pool` is null, or two words: the address of `POOL_RUN`,
and the number of threads that this call may use.
"""

FORMAT_VERSION = 1
POOL_RUN = "pool_run"

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
PYTHON_API = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyTuple_New",
    "PyTuple_Size",
    "PyTuple_GetItem",
    "PyTuple_SetItem",
    "PyLong_FromSsize_t",
    "Py_IncRef",
    "Py_DecRef",
)
# NumPy's functions, by their places in its table, which are part of its ABI.
NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
# The words of a builtin's context. Python's functions come through here, so that a library links to none of them.
CONTEXT = (
    *("weights", "state", "workspace", "workspace_bytes", "pool"),
    *("None", "ndarray", *NUMPY_API, *PYTHON_API, *DTYPES),
)

# Words of a PyArrayObject, the same in NumPy 1 and 2.
ARRAY_TYPE, ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_DTYPE, ARRAY_FLAGS = 1, 2, 3, 4, 7, 8

# What a builtin returns in place of results, besides a program's own status.
DECLINED = -1  # an argument is not exactly the array that the program takes
NEEDS_WORKSPACE = -2


def symbol(prefix: str, role: str, entry: int) -> str:
    return f"{prefix}{role}{entry}"
