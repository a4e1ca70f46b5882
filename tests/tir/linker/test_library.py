"""Tests of linking and exporting: file contents, and cleanup after a failed export."""

import io
import os
import re
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import bfloat16

from loopwright_runtime import UserError, load
from loopwright_runtime.elf import read_elf
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import (
    IN,
    OUT,
    SIZE,
    make_float_specs,
    make_integer_specs,
)
from tir.codegen.llvm import compile_object, format_function_attributes
from tir.linker import link, toolchain
from tir.linker.library import Address, Call, EntryPoint, Library, ObjectCode, TensorSpec
from tir.target import Target

X = np.arange(SIZE, dtype=np.float32)


def serialize_library(library):
    library.write(file := io.BytesIO())
    return file


def make_library_from_ir(body, target, inputs=(), outputs=(), symbol="kernel"):
    """Return a one-kernel library; in `body`, %in and %out point to the first input and output."""
    target = Target.parse(target)
    text = f"""
        define i32 @{symbol}(ptr %args, ptr %frame) #0 {{
            %in = load ptr, ptr %args
            %second = getelementptr ptr, ptr %args, i64 1
            %out = load ptr, ptr %second
            {body}
            ret i32 0
        }}
        declare void @system(ptr)
        attributes #0 = {{ {format_function_attributes(target)} }}"""
    entry = EntryPoint("main", inputs, outputs, [Call(symbol, (IN, OUT))] if inputs else [])
    return Library(target, [ObjectCode(symbol, compile_object(text, target))], [entry])


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_elf_matches_target_architecture_and_supports_64k_pages(architecture, monkeypatch):
    monkeypatch.setenv("PATH", "")
    file = serialize_library(kernels.make_add_library(X, f"llvm -mtriple={architecture}-linux-gnu"))
    elf = read_elf(file)
    assert elf.architecture == architecture
    loaded = [segment for segment in elf.segments.values() if segment.kind == 1]
    assert all((segment.address - segment.offset) % 65536 == 0 for segment in loaded)
    pages = [(s.address // 65536, (s.address + s.memory_bytes - 1) // 65536) for s in loaded]
    assert all(before[1] < after[0] for before, after in pairwise(pages))
    needed = set(re.findall(rb"lib\w+\.so\.\d|GLIBC_[\d.]+", file.getvalue()))
    assert needed == {b"libc.so.6", b"libm.so.6", b"libpthread.so.0"}


def test_link_rejects_object_for_other_architecture():
    arm = kernels.make_add_library(X, "llvm -mcpu=neoverse-n1")
    with pytest.raises(RuntimeError, match="incompatible"):
        serialize_library(replace(arm, target=Target.parse("llvm -mcpu=x86-64")))


def test_missing_linker_error_names_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UserError, match="pip install ziglang"):
        toolchain.find_zig()


def test_symbol_outside_allowlist_fails_at_link_time():
    with pytest.raises(RuntimeError, match="undefined symbol: system"):
        serialize_library(make_library_from_ir("call void @system(ptr %in)", "llvm"))


def test_link_rejects_kernel_with_reserved_symbol():
    with pytest.raises(UserError, match="cannot be named 'free'"):
        serialize_library(make_library_from_ir("", "llvm", symbol="free"))


def test_export_is_deterministic(tmp_path, monkeypatch):
    kernels.make_add_library(X).export_library(tmp_path / "a.so")
    link._compile_runtime.cache_clear()
    monkeypatch.setenv("HOME", "/nonexistent")
    kernels.make_add_library(X).export_library(tmp_path / "b.so")
    assert (tmp_path / "a.so").read_bytes() == (tmp_path / "b.so").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["a.h", "a.so", "b.h", "b.so"]


@pytest.mark.parametrize("hot_element_count", [0, 8, 700_000])
def test_hot_and_cold_weights_are_read_aligned_and_shared(hot_element_count, tmp_path):
    weights = np.arange(hot_element_count + 40_000)
    read_indices = [0, max(hot_element_count - 1, 0), hot_element_count, len(weights) - 1]
    calls = [
        Call(
            "copy_word",
            (Address("weights", offset=8 * element), Address("output", offset=8 * index)),
        )
        for index, element in enumerate(read_indices)
    ]
    arguments = (
        Address("output", 1),
        Address("weights"),
        Address("arena"),
        Address("arena", offset=64),
    )
    outputs = make_integer_specs("elements", len(read_indices)) + make_integer_specs("addresses", 3)
    entry = EntryPoint("main", [], outputs, [*calls, Call("addresses", arguments)], 128)
    kernels.make_library(entry, weights=weights, cold_bytes=320_000).export_library(
        tmp_path / "m.so"
    )
    first, second = load(tmp_path / "m.so"), load(tmp_path / "m.so")
    (_, addresses), (_, other_addresses) = first.run({}), second.run({})
    assert not (addresses % 64).any()
    assert (addresses == other_addresses).tolist() == [True, False, False]
    first.close()
    assert second.run({})[0].tolist() == read_indices


def test_entry_points_have_separate_zeroed_arenas():
    arena = Address("arena")
    dirty = EntryPoint("pack", make_float_specs("x"), [], [Call("mirror", (IN, arena))], 4 * SIZE)
    main = EntryPoint(
        "main",
        make_float_specs("x"),
        make_float_specs("y"),
        [Call("add", (IN, arena, OUT))],
        4 * SIZE,
    )
    with kernels.make_library(dirty, main).load() as model:
        assert model.run({"x": X}, entry="pack") == []
        np.testing.assert_array_equal(model.run({"x": X})[0], X)


def test_load_reports_arena_allocation_failure():
    with pytest.raises(UserError, match=r"cannot allocate .* MB of working memory"):
        kernels.make_library(EntryPoint("main", [], [], [], 1 << 60)).load()


@pytest.mark.parametrize(
    "call", [Call("absent", ()), Call("add", (IN,)), Call("add", (Address("arena", offset=65),))]
)
def test_library_rejects_undefined_symbol_or_invalid_address(call):
    with pytest.raises(ValueError, match=call.symbol):
        kernels.make_library(EntryPoint("main", [], [], [call], 64))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/m.so", "directory does not exist"),
        ("", "is a directory"),
        ("m.h", "is the header's name"),
        ("mine.so", "which loopwright did not write"),
    ],
)
def test_rejected_export_writes_no_files(tmp_path, name, message):
    (tmp_path / "mine.h").write_text("int mine;")
    with pytest.raises(UserError, match=message):
        kernels.make_add_library(X).export_library(tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.h": "int mine;"}


def test_failed_link_preserves_existing_library(tmp_path):
    kernels.make_add_library(X).export_library(tmp_path / "m.so")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RuntimeError):
        make_library_from_ir("call void @system(ptr %in)", "llvm").export_library(tmp_path / "m.so")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def make_conversion_library(instruction, source, result, values, dtype, target):
    """Return a library that applies `instruction` to each of `values`, and its feeds."""
    body = f"""
            br label %start
        start:
            br label %loop
        loop:
            %i = phi i64 [0, %start], [%next, %loop]
            %from = getelementptr {source}, ptr %in, i64 %i
            %to = getelementptr {result}, ptr %out, i64 %i
            %value = load {source}, ptr %from
            %converted = {instruction} {source} %value to {result}
            store {result} %converted, ptr %to
            %next = add i64 %i, 1
            %more = icmp ult i64 %next, {len(values)}
            br i1 %more, label %loop, label %done
        done:"""
    inputs = [TensorSpec("x", values.shape, values.dtype.name)]
    return make_library_from_ir(body, target, inputs, [TensorSpec("y", values.shape, dtype)]), {
        "x": values
    }


def make_rounding_cases(values_16bit, dtype):
    """Return `values_16bit`, the midpoints between them, and their neighbors, as `dtype`."""
    exact = np.sort(values_16bit.astype(dtype))
    ties = exact[1:] / 2 + exact[:-1] / 2
    extremes = np.array([65520, 1e38, -1e38, 1e-44, np.finfo(dtype).max], dtype)
    cases = np.concatenate([exact, ties, extremes])
    return np.concatenate([cases, np.nextafter(cases, np.inf), np.nextafter(cases, -np.inf)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_software_16bit_float_conversions_match_numpy():
    values_16bit = np.arange(65536, dtype=np.uint16).view(np.float16)
    baseline = f"llvm -mtriple={Target.parse('llvm').triple}"
    for arguments in [
        ("fpext", "half", "float", values_16bit, "float32"),
        ("fpext", "half", "double", values_16bit, "float64"),
        ("fptrunc", "float", "half", make_rounding_cases(values_16bit, np.float32), "float16"),
        ("fptrunc", "double", "half", make_rounding_cases(values_16bit, np.float64), "float16"),
    ]:
        library, feeds = make_conversion_library(*arguments, baseline)
        (result,) = library.load().run(feeds)
        expected = feeds["x"].astype(result.dtype)
        np.testing.assert_array_equal(result, expected)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()

    values = make_rounding_cases(np.arange(65536, dtype=np.uint16).view(bfloat16), np.float32)
    library, feeds = make_conversion_library(
        "fptrunc", "float", "bfloat", values, "uint16", baseline
    )
    result = library.load().run(feeds)[0].view(bfloat16)
    np.testing.assert_array_equal(result.astype("f"), values.astype(bfloat16).astype("f"))
