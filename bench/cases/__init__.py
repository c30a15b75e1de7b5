"""The operator benchmark's cases, in a file for each family."""

from . import arithmetic, control, layers, ml, quantized, tensors, transformer, vision
from .case import Case

FAMILIES = (arithmetic, control, layers, ml, quantized, tensors, transformer, vision)
CASES: list[Case] = [case for family in FAMILIES for case in family.CASES]
