"""The compile cache: hits, misses, eviction and unusable directories."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relay_like
import tir
from relay_like import builder, ops
from relay_like.backend.compilation.cache import Cache
from relay_like.backend.fingerprint import compute_compiler_fingerprint
from tir.analysis.fingerprint import compute_fingerprint
from tir.compiler import PackedBuffer
from tir.linker.program import ObjectCode

CODE = tir.CompiledKernel(
    ObjectCode("run", bytes(range(256)), 1, 2), frozenset({0}), ObjectCode("pack", b"\n"),
    frozenset({1, 2}), (PackedBuffer(64, True),), 1,
)  # fmt: skip
KEYS = [f"{index:064x}" for index in range(8)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def build_model(weight=1.0, slope=2.0, rows=4, **options):
    """Return a library and its count of cache hits."""
    x, steps = relay_like.var("x", (rows, 3)), {}
    y = ops.multiply(ops.tanh(ops.matmul(x, relay_like.const(np.full((3, 2), weight, "f")))), slope)
    library = relay_like.build(
        relay_like.Module.of([x], [y]),
        progress=lambda step, done, total: steps.update({step: done}),
        **{"threads": 1} | options,
    )
    return library, steps["cache"]


def serialize_library(library):
    library.write(file := io.BytesIO())
    return file.getvalue()


def test_second_build_hits_cache_and_gives_identical_bytes(monkeypatch):
    first, hits = build_model()
    monkeypatch.delattr(tir, "compile")
    second, second_hits = build_model()
    assert (hits, second_hits) == (0, 1)
    assert serialize_library(first) == serialize_library(second)


def test_changed_weights_hit_cache_across_processes():
    script = f"import runpy; runpy.run_path({__file__!r})['build_model']()"
    subprocess.run([sys.executable, "-c", script], check=True)
    library, hits = build_model(weight=0.1)
    assert hits == 1
    (y,) = library.load().run({"x": np.ones((4, 3), "f")})
    np.testing.assert_allclose(y, 2 * np.tanh(0.3), rtol=1e-5)


def test_change_that_affects_code_misses_cache(monkeypatch):
    build_model()
    changes = {"slope": 2.0000002, "rows": 5, "threads": 2, "target": "llvm -mcpu=cortex-a53"}
    assert [build_model(**{name: value})[1] for name, value in changes.items()] == [0, 0, 0, 0]
    monkeypatch.setattr(builder, "COMPILER_FINGERPRINT", "another")
    assert build_model()[1] == 0


def test_compiler_fingerprint_depends_on_source_and_llvm_version(tmp_path, monkeypatch):
    fingerprints = set()
    for text in ("a = 1", "a = 2"):
        (tmp_path / "pass.py").write_text(text)
        fingerprints.add(compute_compiler_fingerprint(tmp_path))
    monkeypatch.setattr("llvmlite.binding.llvm_version_info", (99, 0, 0))
    assert len(fingerprints | {compute_compiler_fingerprint(tmp_path)}) == 3


def test_stages_with_equal_text_have_distinct_fingerprints():
    def define_stages(swapped):
        x, k = tir.placeholder("x", (3, 3)), tir.axis("i", 3)
        out = tir.compute("out", (3,), lambda i: tir.sum(x[i, k] if swapped else x[k, i], k))
        return out.update([k], [k], out[k] + 1)

    assert (
        compute_fingerprint(define_stages(True))
        == compute_fingerprint(define_stages(True))
        != compute_fingerprint(define_stages(False))
    )


def test_corrupt_entries_miss_and_are_replaced(cache_directory):
    cache = Cache.from_environment()
    cache.write_entry(KEYS[0], CODE)
    cache.write_entry(KEYS[1], CODE)
    entry, other = sorted(cache_directory.iterdir())
    original = entry.read_bytes()
    truncated = [original[:length] for length in range(0, len(original), 7)]
    for content in (*truncated, original.replace(b"64", b"65"), other.read_bytes(), b"\x80\x04."):
        entry.write_bytes(content)
        assert cache.read_entry(KEYS[0]) is None
    entry.unlink()
    os.mkfifo(entry)
    assert cache.read_entry(KEYS[0]) is None
    cache.write_entry(KEYS[0], CODE)
    assert cache.read_entry(KEYS[0]) == CODE


def test_eviction_keeps_recent_entries_and_unrelated_files(cache_directory):
    cache = Cache(Cache.from_environment().directory, max_bytes=3 * 4096)
    (cache_directory / "notes.txt").write_bytes(bytes(20_000))
    for age, key in enumerate(KEYS):
        cache.write_entry(key, CODE)
        os.utime(cache_directory / f"{key}.kernel", (age, age))
    cache.read_entry(KEYS[0])
    cache.evict_entries()
    assert {path.stem for path in cache_directory.iterdir()} == {KEYS[0], *KEYS[-2:], "notes"}


def test_concurrent_access_never_reads_partial_entry(cache_directory):
    cache = Cache(Cache.from_environment().directory, max_bytes=4 * 4096)

    def write_read_and_evict(index):
        cache.write_entry(KEYS[index % 8], CODE)
        entry = cache.read_entry(KEYS[index % 8])
        cache.evict_entries()
        return entry

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_read_and_evict, range(200))) - {None} == {CODE}
    assert 0 < len(list(cache_directory.iterdir())) <= 4


def test_cache_is_owner_only_and_disabled_if_world_writable(cache_directory):
    build_model()
    assert [
        path.stat().st_mode & 0o777 for path in (cache_directory, *cache_directory.iterdir())
    ] == [0o700, 0o600]
    cache_directory.chmod(0o777)
    with pytest.warns(UserWarning, match="writable by other users"):
        assert build_model()[1] == 0


def test_uncreatable_directory_disables_cache_with_warning(cache_directory):
    cache_directory.write_text("a file")
    with pytest.warns(UserWarning, match="LOOPWRIGHT_CACHE"):
        assert build_model()[1] == 0


def test_environment_variable_relocates_or_disables_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    assert [build_model()[1], build_model()[1], *tmp_path.iterdir()] == [0, 0]
    monkeypatch.delenv("LOOPWRIGHT_CACHE")
    assert Cache.from_environment().directory == tmp_path / "loopwright" / "kernels"
