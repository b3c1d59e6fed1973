"""Ask Triton for the linear form of any register layout."""

from functools import lru_cache
from typing import Any

from triton._C.libtriton.gluon_ir import GluonOpBuilder

from workbench.triton_support.specialization import parsed
from workbench.triton_support.targets import Target

Bases = list[list[int]]


@lru_cache(maxsize=256)
def linear_bases(shape: tuple[int, ...], layout: str, target: Target) -> tuple[Bases, Bases, Bases]:
    """The bases of the registers, the lanes and the warps. A cluster's CTAs count as more warps."""
    # As an attribute, the layout is not held to a module's counts of warps and CTAs.
    tile = f"tensor<{'x'.join(map(str, shape))}xf32, {layout}>"
    module, context = parsed(
        f"module {{ llvm.func @f() {{ %0 = ub.poison : {tile}\n llvm.return }} }}", target
    )
    builder, values = GluonOpBuilder(context), list[Any]()
    module.walk(lambda op: values.extend(map(op.get_result, range(op.get_num_results()))))
    attribute = builder.get_gluon_layout_from_tensor(values[0])._to_ir(builder)
    linear = builder.to_linear_layout(attribute, list(shape))
    return linear.reg_bases, linear.lane_bases, linear.warp_bases + linear.block_bases
