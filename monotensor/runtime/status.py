"""The status codes that a program returns."""

OK = 0
INDEX_OUT_OF_RANGE = 1
TOO_LARGE = 2  # the sizes ask for more bytes than can be addressed
FIRST_GUARD = 16  # FIRST_GUARD + i: the sizes break the entry point's guard number i
