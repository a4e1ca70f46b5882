"""User-declared intrinsics, memory scopes and in-place stages."""

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError
from tir.loop_ir.verify import verify_function

PRIVATE = tir.MemoryScope("private", 64, is_addressable=False)


def multiply(left, right):
    return tir.cast(left, "int32") * tir.cast(right, "int32")


def declare_row_update(**options):
    """Return out[j] += sum(a[k] * b[k, j]) for k < 2 and j < 4, with any row stride of `b`."""
    a, b = tir.placeholder("a", (2,)), tir.placeholder("b", (2, 4), strides=(tir.ANY_STRIDE, 1))
    k = tir.axis("k", 2)
    emit = "%sum0 = load <4 x float>, ptr %out, align 4\n"
    for n in range(2):
        emit += f"""
          %pa{n} = getelementptr float, ptr %a, i64 {n}
          %a{n} = load <1 x float>, ptr %pa{n}, align 4
          %splat{n} = shufflevector <1 x float> %a{n}, <1 x float> poison, <4 x i32> zeroinitializer
          %offset{n} = mul i64 %b.stride0, {n}
          %pb{n} = getelementptr float, ptr %b, i64 %offset{n}
          %b{n} = load <4 x float>, ptr %pb{n}, align 4
          %product{n} = fmul <4 x float> %splat{n}, %b{n}
          %sum{n + 1} = fadd <4 x float> %sum{n}, %product{n}
        """
    emit += "store <4 x float> %sum2, ptr %out, align 4"
    definition = tir.compute("out", (4,), lambda j: tir.sum(a[k] * b[k, j], k))
    return tir.Intrinsic("row_update", definition, **{"emit": emit, **options})


def make_matmul(rows=3, depth=6, columns=8, b_strides=None, combine=lambda a, b: b * a):
    a = tir.placeholder("A", (rows, depth))
    b, r = tir.placeholder("B", (depth, columns), strides=b_strides), tir.axis("r", depth)
    c = tir.compute("C", (rows, columns), lambda i, j: tir.sum(combine(a[i, r], b[r, j]), r) + 1)
    s = tir.schedule([a, b], [c])
    _, j, k = s.loops(c)
    return s.split(j, 4).split(k, 2).reorder(k.outer, j.inner), j.inner


@pytest.mark.parametrize(("rows", "depth"), [(3, 6), (2, 3000), (tir.Dim(0, 9), 2)])
def test_tensorized_matmul_with_epilogue_matches_numpy(rows, depth):
    s, loop = make_matmul(rows, depth)
    s = s.tensorize(loop, declare_row_update())
    verify_function(tir.lower(s).run)
    assert "row_update(C.tile[" in str(tir.lower(s))
    rng = np.random.default_rng(0)
    shapes = (tir.sizes.get_max(rows), depth), (depth, 8)
    a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in shapes)
    np.testing.assert_array_equal(tir.build(s)(a, b)[0], a @ b + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"combine": lambda a, b: a + b}, r"but the term is .*differs from a\[k\] \* b\[k, j\]"),
        ({"combine": lambda a, b: a * -b}, r"-?.*B\[r, j\].* is not a read of memory"),
        ({"columns": 7}, "requires a loop of extent 4 for j"),
        ({"b_strides": (1, 6)}, r"requires [ab] at the relative offsets .* storage"),
    ],
)
def test_mismatch_is_rejected_with_the_difference(arguments, message):
    s, loop = make_matmul(**arguments)
    with pytest.raises(tir.ScheduleError, match=message):
        tir.lower(s.tensorize(loop, declare_row_update()))


def test_loop_mismatch_and_later_steps_are_rejected():
    s, loop = make_matmul()
    intrinsic, (_, _, outer, _, inner) = declare_row_update(), s.loops(loop.stage)
    with pytest.raises(tir.ScheduleError, match=r"has the loops \[j, k\], but the nest has"):
        s.tensorize(outer, intrinsic)
    with pytest.raises(tir.ScheduleError, match=r"has a spatial loop j at the level of C.r.inner"):
        s.reorder(inner, loop).tensorize(inner, intrinsic)
    s = s.tensorize(loop, intrinsic)
    with pytest.raises(tir.ScheduleError, match="must stay innermost"):
        s.reorder(loop, outer)
    with pytest.raises(tir.ScheduleError, match="is tensorized"):
        s.unroll(inner)
    with pytest.raises(tir.ScheduleError, match="an earlier step refers"):
        s.split(inner, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emit": "%x = frobnicate"}, "is not valid LLVM IR"),
        ({"emit": None}, "has no LLVM IR"),
        ({"required_feature": "i8mm"}, "requires i8mm, which CPU x86-64-v3 lacks"),
        ({"scopes": {"a": PRIVATE}}, "requires a in scope private, but [AB] is in main memory"),
        ({"in_place": "c"}, "no tensor is named 'c'"),
        ({"in_place": "out"}, "must name operands, but 'out' is the result"),
        ({"padded": "other"}, "no tensor is named 'other'"),
        ({"scopes": {"a": "private"}}, "scopes must map tensor names to tir.MemoryScope"),
        ({"scopes": ["a"]}, "scopes must map tensor names to tir.MemoryScope"),
        ({"reset": "zero"}, "reset must be a tir.Intrinsic"),
    ],
)
def test_unusable_intrinsic_is_rejected(options, message):
    s, loop = make_matmul()
    with pytest.raises(UserError, match=message):
        tir.compile(s.tensorize(loop, declare_row_update(**options)), "llvm -mcpu=x86-64-v3")


def test_two_by_two_tile_compiles_to_smmla_with_its_accumulator_in_a_register():
    a, b = (tir.placeholder(name, (2, 8), "int8") for name in "ab")
    k = tir.axis("k", 8)
    smmla = tir.Intrinsic(
        "smmla",
        tir.compute("c", (2, 2), lambda i, j: tir.sum(multiply(a[i, k], b[j, k]), k)),
        """%x = load <16 x i8>, ptr %a, align 1
           %y = load <16 x i8>, ptr %b, align 1
           %old = load <4 x i32>, ptr %c, align 4
           %new = call <4 x i32> @llvm.aarch64.neon.smmla(
               <4 x i32> %old, <16 x i8> %x, <16 x i8> %y)
           store <4 x i32> %new, ptr %c, align 4""",
        required_feature="i8mm",
    )
    x, y = (tir.placeholder(name, (64, 2, 8), "int8") for name in "xy")
    r = tir.axis("r", 64)
    z = tir.compute("z", (2, 2), lambda i, j: tir.sum(multiply(x[r, i, k], y[r, j, k]), r, k))
    s = tir.schedule([x, y], [z])
    i, j, outer, _ = s.loops(z)
    s = s.reorder(outer, i, j).tensorize(i, smmla)
    text = tir.assembly(s, "llvm -mcpu=neoverse-v1")
    loop = text[text.rindex(".LBB", 0, text.index("smmla")) :].partition("\tb.")[0]
    assert "smmla" in loop
    assert "str" not in loop


def make_scoped_pipeline(tile=4):
    """Return a schedule that loads padded rows into PRIVATE, scales them in place, and stores."""
    u, factor = tir.placeholder("u", (4,), "int32"), tir.placeholder("factor", (), "int32")
    copy = tir.compute("v", (4,), lambda i: u[i])
    move = "%x = load <4 x i32>, ptr {}, align 4\nstore <4 x i32> %x, ptr %v, align 4"
    load = tir.Intrinsic(
        "load",
        copy,
        "%zeros = alloca <4 x i32>\nstore <4 x i32> zeroinitializer, ptr %zeros\n"
        "%p = select i1 %u.is_in_bounds, ptr %u, ptr %zeros\n" + move.format("%p"),
        scopes={"v": PRIVATE},
        padded=["u"],
    )
    scale = tir.Intrinsic(
        "scale",
        tir.compute("v", (4,), lambda i: u[i] * factor[()]),
        """%x = load <4 x i32>, ptr %v, align 4
           %f = insertelement <4 x i32> poison, i32 %factor, i32 0
           %splat = shufflevector <4 x i32> %f, <4 x i32> poison, <4 x i32> zeroinitializer
           %y = mul <4 x i32> %x, %splat
           store <4 x i32> %y, ptr %v, align 4""",
        scopes={"u": PRIVATE, "v": PRIVATE},
        in_place="u",
    )
    store = tir.Intrinsic("store", copy, move.format("%u"), scopes={"u": PRIVATE})
    x = tir.placeholder("x", (6, 4), "int32")
    padded = tir.compute("padded", (8, 4), lambda i, j: x.padded(0)[i - 1, j])
    scaled = tir.compute("scaled", (8, 4), lambda i, j: padded[i, j] * 3)
    out = tir.compute("out", (8, 4), lambda i, j: scaled[i, j])
    s = tir.schedule([x], [out])
    i, _ = s.loops(out)
    s = s.split(i, tile).compute_at(scaled, i.outer).compute_at(padded, i.outer)
    s = s.tensorize(s.loops(padded)[-1], load).tensorize(s.loops(scaled)[-1], scale)
    return s.set_scope(padded, PRIVATE), (padded, scaled, out), store


def test_scoped_pipeline_with_in_place_stage_matches_numpy():
    s, (padded, scaled, out), store = make_scoped_pipeline(tile=3)
    s = s.reuse_buffer(scaled, padded).tensorize(s.loops(out)[-1], store)
    assert "allocate padded: int32[12] in private" in str(tir.lower(s))
    x = np.arange(24, dtype="int32").reshape(6, 4)
    np.testing.assert_array_equal(tir.build(s)(x)[0], np.pad(x, ((1, 1), (0, 0))) * 3)


def test_scope_capacity_and_access_are_checked():
    s, (padded, scaled, out), store = make_scoped_pipeline()
    with pytest.raises(tir.ScheduleError, match=r"overwrites its operand u.*use reuse_buffer"):
        tir.lower(s.set_scope(scaled, PRIVATE))
    s = s.reuse_buffer(scaled, padded)
    with pytest.raises(tir.ScheduleError, match="a plain load or store accesses padded"):
        tir.lower(s)
    s = s.tensorize(s.loops(out)[-1], store).set_scope(padded, PRIVATE, double_buffer=True)
    with pytest.raises(tir.ScheduleError, match=r"holds 64 bytes, but its buffers need 128"):
        tir.lower(s)
    with pytest.raises(tir.ScheduleError, match="is an output"):
        s.set_scope(out, PRIVATE)


def test_reuse_buffer_rejects_stages_that_would_read_overwritten_elements():
    x = tir.placeholder("x", (8,))
    first = tir.compute("first", (8,), lambda i: x[i] + 1)

    def reuse_in_stage(define, also_reads_first=False):
        second = tir.compute("second", (8,), define)
        out = tir.compute("out", (8,), lambda i: second[i] + (first[i] if also_reads_first else 0))
        return tir.schedule([x], [out]).reuse_buffer(second, first), second

    with pytest.raises(tir.ScheduleError, match="only at its own indices"):
        reuse_in_stage(lambda i: first[7 - i])
    with pytest.raises(tir.ScheduleError, match="only consumer"):
        reuse_in_stage(lambda i: first[i], also_reads_first=True)
    s, second = reuse_in_stage(lambda i: first[i] * 2)
    with pytest.raises(tir.ScheduleError, match="twice"):
        s.split(s.loops(second)[0], 3, "shift")
    values = np.arange(8, dtype="float32")
    np.testing.assert_array_equal(tir.build(s)(values)[0], (values + 1) * 2)
