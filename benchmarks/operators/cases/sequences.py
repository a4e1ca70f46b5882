"""Recurrent layers, signals, control flow and sequences."""

from collections.abc import Iterator

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import FEATURES, MATRIX, ROWS, STEPS

PAIR = "pair = SequenceConstruct(x0, x1) zero = Constant<value_int=0>()"
SEQUENCE_NODES = {
    "SequenceConstruct": f"{PAIR} y0 = ConcatFromSequence<axis=0>(pair)",
    "ConcatFromSequence": f"{PAIR} y0 = ConcatFromSequence<axis=1, new_axis=1>(pair)",
    "SequenceAt": f"{PAIR} y0 = SequenceAt(pair, zero)",
    "SequenceErase": f"{PAIR} s = SequenceErase(pair) y0 = ConcatFromSequence<axis=0>(s)",
    "SequenceInsert": f"{PAIR} s = SequenceInsert(pair, x0) y0 = ConcatFromSequence<axis=0>(s)",
    "SequenceLength": f"{PAIR} y0 = SequenceLength(pair)",
    "SequenceEmpty": """e = SequenceEmpty() s = SequenceInsert(e, x0)
        y0 = ConcatFromSequence<axis=0>(s)""",
    "SequenceMap": f"""{PAIR}
        s = SequenceMap<body=f (float[] x) => (float[] y) {{ y = Relu(x) }}>(pair)
        y0 = ConcatFromSequence<axis=0>(s)""",
    "SplitToSequence": """size = Constant<value_int=256>() s = SplitToSequence<axis=1>(x0, size)
        y0 = ConcatFromSequence<axis=0>(s)""",
    "Optional": "o = Optional(x0) y0 = OptionalGetElement(o)",
    "OptionalGetElement": "y0 = OptionalGetElement(x0)",
    "OptionalHasElement": "y0 = OptionalHasElement(x0)",
}


def make_recurrent_cases() -> Iterator[Case]:
    layers = {  # variant: batch size, direction count
        "": (1, 1),
        "bidirectional batch": (8, 2),
    }
    for operator, gate_count in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for variant, (batch, directions) in layers.items():
            weights = [make_weight(directions, gate_count * 128, size) for size in (64, 128)]
            bias = make_weight(directions, 2 * gate_count * 128)
            direction = "forward" if directions == 1 else "bidirectional"
            operands = make_input(STEPS, batch, 64), *weights, bias
            yield make_case(operator, variant, *operands, hidden_size=128, direction=direction)


def make_signal_cases() -> Iterator[Case]:
    lengths = {
        "": Scaled(64, 2048, 16384),
        "composite": Scaled(60, 400, 4000),
        "prime": Scaled(61, 401, 4001),
    }
    for variant, length in lengths.items():
        yield make_case("DFT", variant, make_input(4, length, 1)).with_options(tolerance=1e-3)
    yield make_case("DFT", "inverse batch", make_input(ROWS, 512, 2), inverse=1)
    signal = make_input(1, Scaled(1000, 16_000, 160_000), 1)
    for length in (400, 512):
        yield make_case(
            "STFT", str(length), signal, make_constant(160), make_weight(length)
        ).with_options(tolerance=1e-3)
    for operator in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        length = Scaled(64, 1024, 10240)
        yield make_case(operator, "", make_input(length), make_constant(length)).with_options(
            nodes=f"window = {operator}(x1) y0 = Mul(x0, window)"
        )


def make_control_flow_cases() -> Iterator[Case]:
    yield make_case("If", "", make_input(dtype="bool"), MATRIX).with_options(
        nodes="""y0 = If<then_branch=a () => (float[] y) { y = Relu(x1) },
            else_branch=b () => (float[] y) { y = Neg(x1) }>(x0)"""
    )
    operands = make_constant(STEPS), make_constant(True, "bool"), make_input(FEATURES)
    yield make_case("Loop", "", *operands).with_options(
        output_count=2,
        nodes="""y0, y1 = Loop<body=f (int64 i, bool c, float[768] x)
            => (bool d, float[768] y, float[768] z) {
            d = Identity(c) y = Tanh(x) z = Neg(y) }>(x0, x1, x2)""",
    )
    yield make_case("Scan", "", make_input(FEATURES), make_input(STEPS, FEATURES)).with_options(
        output_count=2,
        nodes="""y0, y1 = Scan<num_scan_inputs=1, body=f (float[768] s, float[768] x)
            => (float[768] y, float[768] z) {
            y = Add(s, x) z = Relu(y) }>(x0, x1)""",
    )
    for operator, nodes in SEQUENCE_NODES.items():
        yield make_case(operator, "", MATRIX, MATRIX).with_options(nodes=nodes)


def make_cases() -> Iterator[Case]:
    yield from make_recurrent_cases()
    yield from make_signal_cases()
    yield from make_control_flow_cases()
