"""The one reader of Triton's IR, and how the values of its types are held in NumPy."""

from workbench.emulator.ir.nodes import Block, Location, Module, Operation, Type
from workbench.emulator.ir.parser import parse

__all__ = ["Block", "Location", "Module", "Operation", "Type", "parse"]
