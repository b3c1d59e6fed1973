"""Make Triton's own operations of an instruction's effect, so that all their checks apply."""

from itertools import count

import numpy as np

from workbench.emulator.assembly.program import Access, AssemblyError
from workbench.emulator.ir import Type
from workbench.emulator.ir.floats import is_float
from workbench.emulator.ir.values import DTYPES, Array
from workbench.emulator.memory.state import Batch
from workbench.emulator.native import access as loops
from workbench.emulator.operations.inline_assembly.builder import Builder, Value
from workbench.emulator.operations.inline_assembly.packs import Packs
from workbench.triton_support.specialization import Specialization

OF_THREADS = ("tid.x", "laneid", "warpid")
ORDERS = {"acquire": "2", "release": "3", "acq_rel": "4"}
_RELAXED, _GPU, _CTA = "1", "1", "2"
_UPDATES = {
    **{"and": loops.AND, "or": loops.OR, "xor": loops.XOR, "exch": loops.EXCHANGE},
    **{"add": loops.ADD, "fadd": loops.FADD},
    **{"max": loops.MAX, "min": loops.MIN, "umax": loops.UMAX, "umin": loops.UMIN},
}
_nanoseconds = count(step=10_000)  # No time passes here, so each look at a clock moves it on.


def pointers_to(build: Builder, access: Access, address: Value, base: Value | None) -> Value:
    """An address that was worked out from the pointer `base` must stay in its allocation."""
    width, shape = DTYPES[access.element].itemsize, (address.type.shape[0], access.count)
    size, offsets = access.count * width, width * np.arange(access.count)
    message = f"an access of {size} bytes in assembly is misaligned"
    addresses = build.apply(
        "asm.checked",
        lambda x: x + offsets,
        Type(shape, "i64"),
        address,
        find_undefined=lambda x: (x % size * (access.count > 1) != 0, message),
    )
    kind = Type(shape, "ptr", access.element)
    if base is None:
        return build.emit("tt.int_to_ptr", [addresses], [kind])[0]
    (start,) = build.emit("tt.ptr_to_int", [base], [Type(base.type.shape, "i64")])
    return build.apply("asm.elementwise", lambda p, x, y: p + (y - x), kind, base, start, addresses)


def make_access(
    build: Builder, access: Access, pointers: Value, mask: Value, values: list[Value]
) -> list[Value]:
    if access.space != "global":
        raise AssemblyError(f"assembly that uses {access.space} memory")
    kind, action = Type(pointers.type.shape, access.element), access.action
    attributes = {"assembly": "true"}
    is_atomic = access.order != "weak" and (access.order, action) != ("volatile", "load")
    if is_atomic:
        attributes["sem"] = ORDERS.get(access.order, _RELAXED)
        attributes["scope"] = _CTA if access.is_for_one_program else _GPU
    elif access.order == "volatile":
        attributes["isVolatile"] = "true"

    operands, results = [pointers, *values, mask], [kind] * (action != "store")
    if action == "load":
        operands.append(build.apply("asm.control", lambda: np.zeros((1, 1, 1), np.int8), kind))
    if action in ("load", "store"):
        name = f"tt.atomic_{action}" if is_atomic else f"tt.{action}"
    elif action == "cas":
        name = "tt.atomic_cas"
    else:
        name, action = (
            "tt.atomic_rmw",
            "fadd" if action == "add" and is_float(kind.element) else action,
        )
        attributes["atomic_rmw_op"] = str(_UPDATES[action])
    return build.emit(name, operands, results, attributes=attributes)


def read_special(build: Builder, name: str, packs: Packs, kernel: Specialization) -> Value:
    """Programs take the multiprocessors in turn."""
    stem, _, letter = name.partition(".")
    axis, target, threads = "xyz".find(letter), kernel.target, packs.threads

    def value(batch: Batch) -> Array | int:
        if name in OF_THREADS:
            assert threads is not None
            warps, lanes = np.divmod(threads, target.warp_size)
            return {"tid": threads, "warpid": warps, "laneid": lanes}[stem][None]
        if stem == "ctaid":
            return batch.launch.program_ids(batch.programs, axis)[:, None]
        if stem == "smid":
            return batch.programs[:, None] % target.multiprocessors
        return {
            "tid": 0,
            "ntid": 1 if axis else kernel.threads,
            "nctaid": batch.launch.grid[axis],
            "nsmid": target.multiprocessors,
            "time": next(_nanoseconds) if stem == "time" else 0,
        }[stem]

    def run(batch: Batch) -> Array:
        return np.array(value(batch), np.int64, ndmin=2)[..., None]

    return build.apply("asm.effect", run, Type((*packs.shape, 1), "i64"))
