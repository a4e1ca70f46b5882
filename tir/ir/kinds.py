"""The kinds of expression node."""

from enum import StrEnum, auto


class Op(StrEnum):
    """The kind of an `Expr`. Values are the lowercase member names, which tuning log keys hash."""

    # Leaves.
    CONST = auto()  # has `value`
    VAR = auto()  # a stage's axis, a loop variable or a symbol; has `name` and `extent`
    AXIS = auto()  # a reduction or update axis; has `name` and `extent`
    LANE = auto()  # the lane index of a vector; has `name`
    SIZE = auto()  # one monomial of a run-time size; has `size`

    # Index arithmetic.
    LINEAR = auto()  # (*atoms); has `coefficients` and `constant_term`
    FLOORDIV = auto()  # (dividend,); has `divisor`
    MOD = auto()  # (dividend,); has `divisor`
    QUOTIENT = auto()  # (dividend, divisor), floored, where the divisor is a run-time size
    REMAINDER = auto()  # (dividend, divisor), the remainder of QUOTIENT
    CHECKED = auto()  # (integer,); has `extent`
    CLAMPED = auto()  # (integer,); has `extent`

    # Memory accesses.
    READ = auto()  # (*indices); see `stage.get_tensor` and `stage.get_pad_value`
    LOAD = auto()  # (offset, mask, masked-off value); see `loop_ir.stmt.get_buffer`

    # Reductions.
    REDUCE = auto()  # (term, *axes); has `combiner`
    ACROSS = auto()  # (vector, lane), a horizontal reduction; has `combiner`
    DOT = auto()  # (a, b) or (a, b, accumulator); see `instructions.get_instruction`

    # Selection and conversion.
    WHERE = auto()  # (condition, then, otherwise)
    RARE = auto()  # a WHERE that computes `then` only if the condition is true in some lane
    UNLIKELY = auto()  # (condition,), with a hint that a branch on it is seldom taken
    CHOOSE = auto()  # (index, *options)
    CAST = auto()  # (value,)
    BITCAST = auto()  # (value,)
    BIT = auto()  # (condition, bit index)

    # Scalar operations, which `scalar.OPS` defines.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()
    MIN = auto()
    MAX = auto()
    NEG = auto()
    ABS = auto()
    FMA = auto()
    POW = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    EXP = auto()
    LOG = auto()
    ERF = auto()
    TANH = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    SINH = auto()
    COSH = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()

    def __repr__(self) -> str:
        """Return the repr of the plain string, which sort keys and fingerprints hash."""
        return str.__repr__(self)


OPS_BY_NAME = {op.value: op for op in Op}  # faster than calling Op(name)
