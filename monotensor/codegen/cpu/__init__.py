"""CPU schedules, and their rendering as LLVM IR."""
