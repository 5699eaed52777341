"""Everything that is LLVM IR: kernels, entry points, the thread pool and the call from Python."""
