"""The benchmark cases, by operator family."""

from benchmarks.operators.cases import (
    data_dependent,
    elementwise,
    fused,
    images,
    indexing,
    layers,
    machine_learning,
    quantized,
    recent_opsets,
    reductions,
    sequences,
    shapes,
)

FAMILIES = (
    *(elementwise, shapes, indexing, data_dependent, reductions, layers, images, sequences),
    *(quantized, recent_opsets, fused, machine_learning),
)
CASES = [case for family in FAMILIES for case in family.make_cases()]
