"""Data-parallel training on MPI: each process has the whole model and a part of every batch."""

from monotensor.distributed.averages import average
from monotensor.distributed.job import broadcast, rank, size

__all__ = ["average", "broadcast", "rank", "size"]
