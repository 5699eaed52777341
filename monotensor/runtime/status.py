"""The status codes that a program returns."""

OK = 0
INDEX_OUT_OF_RANGE = 1
TOO_LARGE = 2  # the sizes ask for more bytes than can be addressed
UNSUPPORTED_CPU = 3  # this and the next two come only from an artifact's C functions
BAD_BUFFER = 4
BAD_THREADS = 5
KERNEL_FAILED = 7  # a user's kernel raised. Kernels' statuses are joined by `or`, so it has the bit of code 1
FIRST_GUARD = 16  # FIRST_GUARD + i: the sizes break the entry point's guard number i
