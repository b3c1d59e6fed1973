"""Compile kernels, keep them on disk, and run their tasks on threads."""

from .disk_cache import cached_njit
from .fork import fork_safe, fork_with_threads, thread_count
from .launch import Kernel, Launch, UnaryLaunch, kernel, record_launches
from .scratch import Workspace, partition

__all__ = [
    "Kernel",
    "Launch",
    "UnaryLaunch",
    "Workspace",
    "cached_njit",
    "fork_safe",
    "fork_with_threads",
    "kernel",
    "partition",
    "record_launches",
    "thread_count",
]
