"""`tl.inline_asm_elementwise`, which is rewritten as other operations before a kernel runs."""

from workbench.emulator.operations.inline_assembly.expansion import expand_assembly

__all__ = ["expand_assembly"]
