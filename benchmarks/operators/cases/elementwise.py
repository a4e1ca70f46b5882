"""Element-wise operators."""

from collections.abc import Iterator

from onnx import TensorProto

from benchmarks.operators.case import (
    Case,
    Operand,
    make_case,
    make_constant,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import (
    CHANNELS,
    FEATURES,
    IMAGE,
    LENGTH,
    MATRIX,
    ROWS,
    SHORT_ROWS,
)

UNARY_BY_RANGE = {
    (-3, 3): (
        *("Abs", "Asinh", "Atan", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor"),
        *("Gelu", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Mish", "Neg", "Relu"),
        *("Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign"),
        *("Tanh", "ThresholdedRelu", "Dropout"),
    ),
    (-0.99, 0.99): ("Acos", "Asin", "Atanh", "Tan"),
    (1, 100): ("Acosh", "Log", "Reciprocal", "Sqrt"),
}
BINARY = (
    *("Add", "Sub", "Mul", "Max", "Min", "Mean", "Sum"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
CASTS = (
    *(("float32", x) for x in ("float16", "float64", "int32", "int64", "uint8", "bool")),
    *((x, "float32") for x in ("float16", "float64", "int64", "uint8", "bool")),
    ("int64", "int32"),
    ("float64", "int32"),
)
ELEMENT_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


def make_matrix(dtype: str = "float32", low: float = 1, high: float = 100) -> Operand:
    return make_input(ROWS, FEATURES, dtype=dtype, low=low, high=high)


def make_unary_cases() -> Iterator[Case]:
    for (low, high), operators in UNARY_BY_RANGE.items():
        for operator in operators:
            yield make_case(operator, "", make_matrix(low=low, high=high))
    for operator in ("Exp", "Log", "Tanh", "Sigmoid", "Sqrt", "Sin"):
        yield make_case(operator, "float64", make_matrix("float64", 0.1, 3))
    yield make_case("Tanh", "float16", make_matrix("float16", -3, 3)).with_options(tolerance=1e-3)
    yield make_case("Gelu", "tanh", MATRIX, approximate="tanh")
    yield make_case("Swish", "", MATRIX).with_options(opset=24)
    yield make_case("Clip", "", MATRIX, *(make_constant(x, "float32") for x in (0, 2)))
    yield make_case("PRelu", "", IMAGE, make_weight(CHANNELS, 1, 1))
    yield make_case("Not", "", make_matrix("bool"))
    yield make_case("BitwiseNot", "", make_matrix("int32"))
    for source, target in CASTS:
        element_type = getattr(TensorProto, ELEMENT_TYPES.get(target, target.upper()))
        yield make_case("Cast", f"{source} to {target}", make_matrix(source), to=element_type)
    yield make_case("CastLike", "", MATRIX, make_constant(0, "int32"))
    yield make_case("BitCast", "", MATRIX, to=TensorProto.INT32).with_options(opset=26)


def make_binary_cases() -> Iterator[Case]:
    for operator in BINARY:
        yield make_case(operator, "", MATRIX, MATRIX)
    for dtype in ("int32", "int64", "float16", "float64"):
        for operator in ("Add", "Mul", "Div"):
            case = make_case(operator, dtype, make_matrix(dtype), make_matrix(dtype))
            yield case.with_options(tolerance=1e-3)
    yield make_case("Add", "row", MATRIX, make_input(FEATURES))
    yield make_case("Add", "column", MATRIX, make_input(ROWS, 1))
    yield make_case("Add", "outer", make_input(ROWS, 1), make_input(1, FEATURES))
    yield from make_case("Mul", "channel", IMAGE, make_input(CHANNELS, 1, 1)).with_dynamic_twin()
    yield make_case("Mul", "short rows", SHORT_ROWS, make_input(4))
    yield make_case("Mul", "short columns", make_input(LENGTH, 3), make_input(LENGTH, 1))
    yield make_case("Equal", "int64", make_matrix("int64"), make_constant(3))
    yield make_case("Div", "", MATRIX, make_matrix())
    yield make_case("Div", "int64 by constant", make_matrix("int64"), make_constant(7))
    yield make_case("Mod", "int64", make_matrix("int64"), make_matrix("int64"))
    yield make_case("Mod", "int32 by constant", make_matrix("int32"), make_constant(7, "int32"))
    yield make_case("Mod", "float32", make_matrix(), make_matrix(), fmod=1)
    yield make_case("Pow", "", make_matrix(), MATRIX)
    yield make_case("Pow", "scalar base", make_constant(10, "float32"), MATRIX)
    for exponent in (2, 0.5, -1, 1.5):
        yield make_case("Pow", str(exponent), make_matrix(), make_constant(exponent, "float32"))
    yield make_case("Pow", "int64", make_matrix("int64"), make_matrix("int64", 0, 5))
    for operator in ("And", "Or", "Xor"):
        yield make_case(operator, "", make_matrix("bool"), make_matrix("bool"))
    for operator in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield make_case(operator, "", make_matrix("int32"), make_matrix("int32"))
    for dtype, direction in (("uint32", "LEFT"), ("uint8", "RIGHT")):
        operands = make_matrix(dtype), make_matrix(dtype, 0, 8)
        yield make_case("BitShift", dtype, *operands, direction=direction)
    yield make_case("Sum", "4 inputs", *[MATRIX] * 4)
    yield make_case("Where", "", make_matrix("bool"), MATRIX, MATRIX)
    yield make_case("SwiGLU", "", MATRIX, MATRIX).with_options(
        opset=28, peer_nodes="s = Sigmoid(x0) g = Mul(x0, s) y0 = Mul(g, x1)"
    )


def make_cases() -> Iterator[Case]:
    yield from make_unary_cases()
    yield from make_binary_cases()
