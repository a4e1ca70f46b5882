"""Emit LLVM IR for loads and stores: contiguous, masked, shuffled or gathered."""

from collections.abc import Sequence

from tir.codegen.context import EmitterContext
from tir.codegen.ir_writer import (
    Value,
    format_literal,
    format_type,
    get_element_type,
    make_integer,
    make_vector,
)
from tir.codegen.store_groups import find_lane_variable
from tir.ir import dtypes, index, scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Buffer, Store, get_buffer
from tir.lowering.transforms.vectorize import get_lane_stride, get_vector_width

MAX_SHUFFLED_STRIDE = 4  # up to this stride, a wide access and a shuffle outperform a gather
MIN_MASKED_ITEMSIZE = 4  # of a masked load without mask registers
MAX_PAD_ROW_LENGTH = 1 << 14
PAD_ROW_STEP = 256  # unrolled accesses within this distance share one row selection


def get_storage_type(dtype: str) -> str:
    return "i8" if dtype == dtypes.BOOL else get_element_type(dtype)


def _find_active_lanes(mask: Expr, lane: Expr) -> list[int] | None:
    """Return the lanes in which `mask` is true, or None if they are known only at run time."""
    if mask is scalar.TRUE:
        return list(range(lane.hi + 1))
    if mask.free_variables != {lane} or mask.is_symbolic:
        return None
    values = [scalar.Substitution({lane: index.const(n)})(mask) for n in range(lane.hi + 1)]
    is_static = all(value.is_const for value in values)
    return [n for n, value in enumerate(values) if value.value] if is_static else None


def _split_conjunction(condition: Expr) -> list[Expr]:
    if condition.op is not Op.AND:
        return [condition]
    return [part for arg in condition.args for part in _split_conjunction(arg)]


class MemoryEmitter:
    """Emits loads and stores, using `context` for their offsets, masks and values."""

    def __init__(self, context: EmitterContext) -> None:
        self.context, self.out = context, context.out

    def emit_address(self, buffer: Buffer, offset: Expr, base: Value | None = None) -> Value:
        """Emit `buffer`'s address at `offset` as one GEP per loop level, so each can be hoisted."""
        context, element = self.context, get_storage_type(buffer.dtype)
        pointer = context.pointers[buffer] if base is None else base
        for part in context.split_by_loop_depth(offset):
            pointer = context.get_or_emit(
                (pointer, element, part, context.get_memory_version(part)),
                lambda: self.out.emit_gep(pointer, element, context.emit_expression(part)),  # noqa: B023
            )
        return pointer

    def _emit_guarded_address(
        self, load: Expr, offset: Expr, condition: Expr, access_width: int
    ) -> Value:
        """Emit the address of `offset`, or of a row of pad values where `condition` is false.

        Inner loops index from the selected address, so the selection is hoisted out of them.
        """
        buffer, pad_value, context = get_buffer(load), load.args[2], self.context
        if condition is scalar.TRUE:
            return self.emit_address(buffer, offset)
        parts, constant = index.get_terms(offset)
        inner_terms = [
            (a, s)
            for a, s in parts.items()
            if context.get_loop_depth(a) > context.get_loop_depth(condition)
        ]
        inner = index.make_linear(inner_terms, constant % PAD_ROW_STEP)
        if inner.lo < 0 or inner.hi + access_width > MAX_PAD_ROW_LENGTH:
            inner = index.const(0)
        element, size = get_storage_type(buffer.dtype), get_vector_width(inner.hi + access_width)
        item = format_literal(
            pad_value.value + 0 if buffer.dtype == dtypes.BOOL else pad_value.value, buffer.dtype
        )
        row = Value("ptr", 1, f"@pad.{element}.{item}.{size}")
        kind = f"[{size} x {element}]"
        items = (
            f"[{', '.join([f'{element} {item}'] * size)}]"
            if item.strip("0x")
            else "zeroinitializer"
        )
        self.out.globals[row.name] = f"{row.name} = private constant {kind} {items}, align 64"
        address, is_in_bounds = (
            self.emit_address(buffer, offset - inner),
            context.emit_expression(condition),
        )
        start = context.get_or_emit(
            (is_in_bounds, address, row), lambda: self.out.emit_select(is_in_bounds, address, row)
        )
        return self.emit_address(buffer, inner, start)

    def emit_load(self, load: Expr) -> Value:
        buffer, (offset, condition, _), out = get_buffer(load), load.args, self.out
        lane = find_lane_variable(offset, condition)
        if lane is None:
            return self._convert_from_storage(
                buffer,
                self._emit_unmasked_load(
                    buffer, self._emit_guarded_address(load, offset, condition, 1), 1
                ),
            )
        width, stride = get_vector_width(lane.hi + 1), get_lane_stride(offset, lane)
        otherwise = self._emit_pad_value(load, width)
        if (
            stride == width > 2
            and (column := self._emit_column_load(load, lane, width)) is not None
        ):
            return self._convert_from_storage(buffer, column)
        if (
            stride is None
            and (repeated := self._emit_replicating_load(load, lane, width)) is not None
        ):
            return repeated
        if stride is None or not 0 < abs(stride) <= MAX_SHUFFLED_STRIDE:
            pointers, mask = (
                self._emit_pointer_vector(buffer, offset, width),
                self.context.emit_mask(condition, lane),
            )
            result = self._emit_masked_access(
                "gather", buffer, pointers, mask, otherwise, lane.hi + 1
            )
            return self._convert_from_storage(buffer, result)
        conjuncts = _split_conjunction(condition)
        lane_condition = scalar.make_conjunction(
            conjunct for conjunct in conjuncts if lane in conjunct.free_variables
        )
        uniform_condition = scalar.make_conjunction(
            conjunct for conjunct in conjuncts if lane not in conjunct.free_variables
        )
        start, lane_offsets = self._compute_lane_offsets(offset, lane, stride)
        may_overrun = buffer.has_slack and stride == 1
        if buffer.has_slack and stride in (2, 4) and lane.hi + 1 == width:
            phase = start % stride
            if phase.is_const and (start - phase).hi + stride * width <= buffer.size:
                # Interleaved reads become one load, which LLVM can keep in registers.
                start, lane_offsets, may_overrun = (
                    start - phase,
                    [p + phase.value for p in lane_offsets],
                    True,
                )
        access_width = get_vector_width(max(lane_offsets) + 1)
        pointer = self._emit_guarded_address(load, start, uniform_condition, access_width)
        if lane_condition is scalar.TRUE and (len(lane_offsets) == access_width or may_overrun):
            result = self._emit_unmasked_load(buffer, pointer, access_width)
        else:
            result = self._emit_partial_load(load, pointer, lane_condition, lane, lane_offsets)
        if stride != 1:
            result = out.emit_shuffle(
                result, lane_offsets + lane_offsets[:1] * (width - len(lane_offsets))
            )
        return self._convert_from_storage(buffer, result)

    def _emit_partial_load(
        self, load: Expr, pointer: Value, condition: Expr, lane: Expr, lane_offsets: list[int]
    ) -> Value:
        """Load `lane_offsets` from `pointer`, in the lanes where `condition` is true.

        If the target emulates that masked load, a plain load serves the case of all lanes.
        """
        buffer, context, out, target = get_buffer(load), self.context, self.out, self.context.target
        span = max(lane_offsets) + 1
        width = get_vector_width(span)
        passthrough = self._emit_pad_value(load, width)

        def emit_masked() -> Value:
            mask = self._expand_mask(context.emit_mask(condition, lane), lane_offsets, width)
            return self._emit_masked_access("load", buffer, pointer, mask, passthrough, span)

        def emit_span() -> Value:
            elements = self._emit_unmasked_load(buffer, pointer, span)
            return (
                elements
                if span == width
                else out.emit_shuffle(elements, [min(n, span - 1) for n in range(width)])
            )

        is_wide = dtypes.get_itemsize(buffer.dtype) >= MIN_MASKED_ITEMSIZE
        if span == 1 or target.has_mask_registers or (target.masked_memory and is_wide):
            return emit_masked()
        if condition is scalar.TRUE:
            return emit_span()
        if _find_active_lanes(condition, lane) is not None:
            return emit_masked()
        is_full = context.emit_expression(scalar.make_across(Op.AND, condition, lane))
        full, partial, done = (out.make_name() for _ in range(3))
        out.emit_instruction(f"br {is_full}, label %{full}, label %{partial}")
        incoming = []
        for label, emit in ((full, emit_span), (partial, emit_masked)):
            out.start_block(label)
            with context.enter_scope():
                incoming.append(f"[{emit().name}, %{out.block}]")
            out.emit_instruction(f"br label %{done}")
        out.start_block(done)
        return out.emit_value(
            passthrough.element, width, f"phi {passthrough.type} {', '.join(incoming)}"
        )

    def _emit_replicating_load(self, load: Expr, lane: Expr, width: int) -> Value | None:
        """Emit `load` as a shorter load and a shuffle if consecutive lanes repeat each element."""
        offset, condition, pad_value = load.args
        part = next(
            (atom for atom in index.get_terms(offset)[0] if lane in atom.free_variables), lane
        )
        if (
            part.op is not Op.FLOORDIV
            or part.args[0] is not lane
            or lane in pad_value.free_variables
        ):
            return None
        short_lane = index.make_lane(part.hi + 1)
        offset, condition = (
            scalar.rewrite_expression(x, lambda e: short_lane if e is part else e)
            for x in (offset, condition)
        )
        if lane in offset.free_variables or lane in condition.free_variables or not part.hi:
            return None
        elements = self.context.emit_vector(
            get_buffer(load).make_load(offset, condition, pad_value), get_vector_width(part.hi + 1)
        )
        return self.out.emit_shuffle(
            elements, [min(n // part.divisor, part.hi) for n in range(width)]
        )

    def _emit_column_load(self, load: Expr, lane: Expr, width: int) -> Value | None:
        """Emit `load` by deinterleaving row pairs, if it reads a column of a square stack tile.

        Columns share these shuffles, so a full transpose takes log2(`width`) shuffles per vector.
        """
        buffer, (offset, condition, _), context = get_buffer(load), load.args, self.context
        column = offset - lane * width
        area = width * width
        fits = buffer.size % (width if buffer.size <= area else area) == 0
        if not (buffer in context.private and fits and column.is_const):
            return None
        tile_index, column_index = divmod(column.value, area)
        if column_index >= width or not 0 <= column.value < buffer.size:
            return None

        def load_row(row_index: int) -> Value:
            start = index.const(min(tile_index * area + row_index * width, buffer.size - width))
            return context.get_or_emit(
                (buffer, start, width, context.get_memory_version(load)),
                lambda: self._emit_unmasked_load(buffer, self.emit_address(buffer, start), width),
            )

        def emit_deinterleave(first: Value, second: Value, odd: int) -> Value:
            lanes = range(odd, 2 * width, 2)
            return context.get_or_emit(
                (first, second, lanes), lambda: self.out.emit_shuffle(first, lanes, second)
            )

        rows = [load_row(row_index) for row_index in range(width)]
        while len(rows) > 1:
            rows = [
                emit_deinterleave(rows[n], rows[n + 1], column_index % 2)
                for n in range(0, len(rows), 2)
            ]
            column_index //= 2
        if condition is scalar.TRUE:
            return rows[0]
        otherwise = self._emit_pad_value(load, width)
        return self.out.emit_select(context.emit_mask(condition, lane), rows[0], otherwise)

    def emit_stores(self, stores: Sequence[Store]) -> None:
        """Emit a group of `group_stores`, interleaving the vectors of several into one store."""
        if len(stores) < 2:
            for store in stores:
                self._emit_store(store)
            return
        out, context = self.out, self.context
        buffer, offset, mask = stores[0].buffer, stores[0].offset, stores[0].mask
        lane = find_lane_variable(offset)
        assert lane is not None
        width, count = get_vector_width(lane.hi + 1), len(stores)
        values = [
            self._convert_to_storage(buffer, context.emit_vector(x.value, width)) for x in stores
        ]
        values += values[-1:] * (get_vector_width(count) - count)
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [out.emit_shuffle(a, range(2 * a.width), b) for a, b in pairs]
        pointer, active = (
            self.emit_address(buffer, offset - lane * count),
            _find_active_lanes(mask, lane),
        )
        if active and active[-1] == len(active) - 1:
            sources = [member * width + n for n in active for member in range(count)]
            self._emit_unmasked_store(buffer, pointer, out.emit_shuffle(values[0], sources))
            return
        origins = [divmod(n, count) for n in range(values[0].width)]
        value = out.emit_shuffle(values[0], [member * width + n % width for n, member in origins])
        lane_mask = context.emit_mask(mask, lane)
        inactive = out.emit_splat(make_integer(0, "i1"), width)
        wide_mask = out.emit_shuffle(lane_mask, [min(n, width) for n, _ in origins], inactive)
        self._emit_masked_access("store", buffer, pointer, wide_mask, value, count * (lane.hi + 1))

    def _emit_unmasked_store(self, buffer: Buffer, pointer: Value, value: Value) -> None:
        self.out.emit_instruction(
            f"store {value}, {pointer}, align {dtypes.get_itemsize(buffer.dtype)}"
        )

    def _emit_lane_stores(
        self, buffer: Buffer, pointer: Value, value: Value, lanes_by_offset: dict[int, int]
    ) -> None:
        """Store lanes of `value` at offsets from `pointer`, as one vector if they are dense."""
        offsets = sorted(lanes_by_offset)
        lanes, out = [lanes_by_offset[offset] for offset in offsets], self.out
        if len(offsets) > 1 and offsets[-1] - offsets[0] == len(offsets) - 1:
            parts = [value if lanes == list(range(value.width)) else out.emit_shuffle(value, lanes)]
        else:
            parts = [out.extract_lane(value, lane) for lane in lanes]
        for offset, part in zip(offsets, parts, strict=False):
            address = (
                out.emit_gep(pointer, value.element, make_integer(offset)) if offset else pointer
            )
            self._emit_unmasked_store(buffer, address, part)

    def _emit_store(self, store: Store) -> None:
        buffer, out, context = store.buffer, self.out, self.context
        value = self._convert_to_storage(buffer, context.emit_expression(store.value))
        lane = find_lane_variable(store.offset, store.value, store.mask)
        if lane is None:
            self._emit_unmasked_store(buffer, self.emit_address(buffer, store.offset), value)
            return
        width, stride = get_vector_width(lane.hi + 1), get_lane_stride(store.offset, lane)
        value, mask = out.emit_splat(value, width), context.emit_mask(store.mask, lane)
        stays_in_registers = stride == 1 and (buffer in context.private or buffer.kind == "tile")
        avoids_mask = not (stays_in_registers or context.target.has_mask_registers)
        if stride and avoids_mask and (active := _find_active_lanes(store.mask, lane)) is not None:
            pointer = self.emit_address(buffer, store.offset - lane * stride)
            self._emit_lane_stores(buffer, pointer, value, {n * stride: n for n in active})
            return
        shuffled = stride is not None and 0 < abs(stride) <= MAX_SHUFFLED_STRIDE
        if stride is None or not (stride == 1 or (shuffled and context.target.masked_memory)):
            pointers = self._emit_pointer_vector(buffer, store.offset, width)
            self._emit_masked_access("scatter", buffer, pointers, mask, value, lane.hi + 1)
            return
        start, lane_offsets = self._compute_lane_offsets(store.offset, lane, stride)
        pointer, access_width = (
            self.emit_address(buffer, start),
            get_vector_width(max(lane_offsets) + 1),
        )
        if stride != 1:
            value = self._permute_lanes(value, lane_offsets, access_width)
        mask = self._expand_mask(mask, lane_offsets, access_width)
        is_full_width = len(lane_offsets) == access_width or (buffer.kind == "tile" and stride == 1)
        if not (is_full_width and store.mask is scalar.TRUE):
            if stride != 1 or buffer not in context.private:
                self._emit_masked_access(
                    "store", buffer, pointer, mask, value, max(lane_offsets) + 1
                )
                return
            previous = self._emit_unmasked_load(buffer, pointer, access_width)
            value = out.emit_select(mask, value, previous)  # stays in registers
        self._emit_unmasked_store(buffer, pointer, value)

    def _emit_masked_access(
        self,
        access: str,
        buffer: Buffer,
        pointer: Value,
        mask: Value,
        data: Value,
        active_count: int,
    ) -> Value:
        """Emit a load or store under `mask`, limited to the first `active_count` lanes.

        `data` is the value to store, or the passthrough value of a load's inactive lanes.

        A fully inactive register is omitted, because on AVX2 LLVM may load it without a mask.
        """
        out, size, width = self.out, dtypes.get_itemsize(buffer.dtype), data.width
        is_load = access in ("load", "gather")
        if (width - active_count) * size < self.context.target.vector_bytes:
            name = f"llvm.masked.{access}.{data.suffix}.{pointer.suffix}"
            align = make_integer(size, "i32")
            if is_load:
                return out.emit_call(data.element, width, name, pointer, align, mask, data)
            return out.emit_call("void", 1, name, data, pointer, align, mask)
        results = []
        for lanes in (range(width // 2), range(width // 2, width)):
            half = out.emit_shuffle(data, lanes)
            if active_count > lanes.start:
                part_pointer = (
                    out.emit_shuffle(pointer, lanes)
                    if pointer.width > 1
                    else out.emit_gep(pointer, data.element, make_integer(lanes.start))
                )
                part_active_count = min(active_count, lanes.stop) - lanes.start
                half = self._emit_masked_access(
                    access,
                    buffer,
                    part_pointer,
                    out.emit_shuffle(mask, lanes),
                    half,
                    part_active_count,
                )
            results.append(half)
        return out.emit_shuffle(results[0], range(width), results[1]) if is_load else data

    def _compute_lane_offsets(
        self, offset: Expr, lane: Expr, stride: int
    ) -> tuple[Expr, list[int]]:
        """Return the lowest offset that the lanes access, and each lane's offset from it."""
        lowest = min(0, stride * lane.hi)
        return offset - lane * stride + lowest, [stride * n - lowest for n in range(lane.hi + 1)]

    def _permute_lanes(self, value: Value, lane_offsets: list[int], access_width: int) -> Value:
        """Move each lane of `value` to its index in `lane_offsets`. Other lanes are unspecified."""
        return self.out.emit_shuffle(
            value, [lane_offsets.index(p) if p in lane_offsets else 0 for p in range(access_width)]
        )

    def _expand_mask(self, mask: Value, lane_offsets: list[int], access_width: int) -> Value:
        if lane_offsets == list(range(len(lane_offsets))):
            return mask
        permuted = self._permute_lanes(mask, lane_offsets, access_width)
        return self.out.emit_binary(
            "and", permuted, make_vector("i1", [p in lane_offsets for p in range(access_width)])
        )

    def _emit_pointer_vector(self, buffer: Buffer, offset: Expr, width: int) -> Value:
        return self.out.emit_splat(self.emit_address(buffer, offset), width)

    def _emit_unmasked_load(self, buffer: Buffer, pointer: Value, width: int) -> Value:
        element = get_storage_type(buffer.dtype)
        metadata = "" if buffer in self.context.written else ", !invariant.load !0"
        alignment = dtypes.get_itemsize(buffer.dtype)
        text = f"load {format_type(element, width)}, {pointer}, align {alignment}{metadata}"
        return self.out.emit_value(element, width, text)

    def _emit_pad_value(self, load: Expr, width: int) -> Value:
        return self.out.emit_splat(
            self._convert_to_storage(get_buffer(load), self.context.emit_expression(load.args[2])),
            width,
        )

    def _convert_from_storage(self, buffer: Buffer, value: Value) -> Value:
        if buffer.dtype != dtypes.BOOL:
            return value
        return self.out.emit_binary(
            "icmp ne", value, self.out.emit_splat(make_integer(0, "i8"), value.width)
        )

    def _convert_to_storage(self, buffer: Buffer, value: Value) -> Value:
        return self.out.emit_conversion("zext", value, get_storage_type(buffer.dtype))
