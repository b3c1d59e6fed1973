"""The sizes that a block may have."""

from workbench.arguments import as_integer

MAX_BLOCK = 1 << 24


def checked_block(block: object, name: str = "block") -> int:
    size = as_integer(name, block, "use a power of two such as 32")
    if size < 0:
        raise ValueError(f"{name} = {size} is negative; use a power of two such as 32.")
    if not 2 <= size <= MAX_BLOCK or size & (size - 1):
        raise ValueError(f"{name} = {size} is not a power of two from 2 to 2^24; 32 is usual.")
    return size


def check_whole_blocks(k: int, block: int, name: str = "block") -> None:
    if 0 < k < block:
        raise ValueError(f"K = {k} is below {name} = {block}; pad the last axis to {block}.")
    if k % block:
        raise ValueError(
            f"K = {k} is not a multiple of {name} = {block}; pad the last axis to {k + -k % block}."
        )
