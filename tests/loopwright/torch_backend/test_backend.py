"""torch.compile with loopwright, against eager PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import loopwright
import relay_like
from loopwright.torch_backend import dispatch
from loopwright.torch_backend.weights import Snapshot
from loopwright_runtime import cpu
from tests.support.loopwright.torch_helpers import compile_model, expect_fallback, get_counts
from tests.support.loopwright.torch_helpers import reset_compiler as reset_compiler

pytestmark = pytest.mark.filterwarnings("error::loopwright.FallbackWarning")


def make_small_network():
    return nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.ReLU()).eval()


def test_package_import_loads_no_large_dependencies():
    modules = "{'torch', 'numpy', 'onnx', 'llvmlite'}"
    script = (
        f"import sys, loopwright; loopwright.metrics(); assert not {modules} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiles_one_static_and_one_dynamic_library():
    model = make_small_network()
    compiled = compile_model(model)
    for batch in (2, 2, 3, 4, 3):  # From the second size on, dynamo's graph is symbolic.
        x = torch.randn(batch, 3, 4, 4)
        assert_close(compiled(x), model(x))
    metrics = loopwright.metrics()
    assert get_counts() == (2, 3, 0)
    assert metrics.kernels_compiled + metrics.kernels_from_disk >= 2
    assert metrics.compile_seconds > 0 < metrics.run_seconds
    x.resize_(1000)


def test_weight_changes_trigger_recompilation():
    model, x = make_small_network(), torch.randn(1, 3, 4, 4)
    conv, norm, compiled = model[0], model[1], compile_model(model)
    changes = [
        lambda: None,
        lambda: conv.weight.mul_(2),
        lambda: model.load_state_dict(make_small_network().state_dict()),
        lambda: setattr(conv.weight, "data", torch.randn(5, 3, 1, 1)),
        lambda: conv.weight.data[2, 1].add_(1),
        lambda: norm.running_mean.sub_(1),
        lambda: setattr(conv, "bias", nn.Parameter(torch.randn(5))),
    ]
    for change_count, change in enumerate(changes, 1):
        change()
        assert_close(compiled(x), model(x))
        assert_close(compiled(x), model(x))
        assert get_counts() == (change_count, change_count, 0)


@pytest.mark.parametrize("kind", ["own", "numpy", "shared", "inference", "view", "buffer"])
def test_digest_changes_after_write_to_any_storage_kind(kind):
    with torch.inference_mode(kind == "inference"):
        tensor = torch.zeros(4, 6)
        tensor = tensor.share_memory_() if kind == "shared" else tensor
        alias = tensor.numpy() if kind == "numpy" else tensor.data
        part = tensor[1:, ::5] if kind in ("view", "buffer") else tensor
        tracked = [part if kind == "buffer" else nn.Parameter(part, requires_grad=False)]
        snapshots = [Snapshot(tracked)]
        for value in (1, 2):
            assert Snapshot(tracked).digests == snapshots[-1].digests
            assert snapshots[-1].is_current(tracked)
            alias[3, 5] = value
            assert not snapshots[-1].is_current(tracked)
            snapshots.append(Snapshot(tracked))  # as another graph might, which renews the mark
            assert not snapshots[-2].is_current(tracked)
        assert len({tuple(snapshot.digests) for snapshot in snapshots}) == 3


def test_write_through_later_numpy_alias_is_detected():
    tracked = [nn.Parameter(torch.zeros(4), requires_grad=False)]
    marked, alias = Snapshot(tracked), tracked[0].numpy()
    assert not marked.is_current(tracked)
    shared = Snapshot(tracked)
    alias[0] = 1
    assert not shared.is_current(tracked)


def test_tracked_weights_support_training_and_resize():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    untracked = copy.deepcopy(model)
    for module in (model, untracked):
        optimizer = torch.optim.Adam(module.parameters())
        for _ in range(2):
            Snapshot(list(model.parameters()))
            with torch.enable_grad():
                module(x).sum().backward()
            optimizer.step()
    assert_close(model.state_dict(), untracked.state_dict())
    buffer = torch.ones(2)
    Snapshot([buffer])
    assert buffer.resize_(1000).fill_(2).sum() == 2000


def test_module_instances_use_separate_weights():
    models, x = [nn.Linear(3, 2) for _ in range(5)], torch.randn(4, 3)
    for model in models * 2:
        assert_close(compile_model(model)(x), model(x))
    assert get_counts() == (5, 5, 0)


def test_weight_modified_on_every_call_becomes_input():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled = compile_model(model)
    for _ in range(10):
        model.bias.add_(1)
        assert_close(compiled(x), model(x))
    assert get_counts() == (4, 6, 0)


def test_only_unsupported_operator_falls_back():
    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return torch.linalg.qr(hidden)[1].sum(0) + hidden * torch.tensor([1.0, 2, 3]), None

    model, x = Model(4, 3), torch.randn(4, 5).T
    compiled = compile_model(model)
    with expect_fallback("linalg_qr") as warned:
        for _ in range(2):
            assert_close(compiled(x), model(x))
    assert len(warned) == 1
    assert get_counts() == (2, 2, 2)
    assert list(loopwright.metrics().fallback_reasons.values()) == [2]


def test_random_operator_falls_back():
    compiled = compile_model(lambda x: nn.functional.dropout(x, 0.5) + 1)
    with expect_fallback("dropout"):
        first, second = compiled(torch.ones(100)), compiled(torch.ones(100))
    assert set(first.tolist()) == {1, 3}
    assert not first.equal(second)


def test_call_requiring_gradients_falls_back():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.enable_grad(), expect_fallback("gradients"):
        compile_model(model)(x).sum().backward()
    assert_close(model.weight.grad, x.sum(0).expand(2, 3))
    with torch.inference_mode():
        assert_close(compile_model(model)(x), model(x))
    with torch.enable_grad():
        assert_close(compile_model(torch.no_grad()(lambda x: model(x)))(x), model(x))
    assert get_counts() == (2, 0, 1)


def test_in_place_operator_modifies_input():
    x = torch.ones(3)
    assert compile_model(lambda x: x.add_(1) * 2)(x).tolist() == [4, 4, 4]
    assert x.tolist() == [2, 2, 2]


def test_batch_norm_in_training_mode_updates_its_statistics():
    model, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    eager = copy.deepcopy(model)
    with expect_fallback("batch_norm"):
        assert_close(compile_model(model)(x), eager(x))
    assert_close(model.state_dict(), eager.state_dict())


def test_result_strides_and_aliasing_match_eager():
    def function(x):
        y = x + 1
        return x[1], y, y.T[1:], x.sum(0).expand(2, 4), x.sum(), (x[:1] * 2).T, x[:0] + 1

    compiled, batches = compile_model(function), torch.randn(2, 3, 4)
    for x in batches:
        assert_close(results := compiled(x), function(x), check_stride=True)
    results[0].zero_()
    results[2].zero_()
    assert not x[1].any()
    assert not results[1][:, 1:].any()
    assert get_counts() == (1, 1, 0)


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_fused_transformer_layers_are_compiled(activation, norm_first):
    settings = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = nn.TransformerEncoderLayer(8, 2, 8, **settings).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.5)
    padding, causal = torch.arange(3) >= torch.tensor([[3], [2]]), torch.ones(3, 3).triu(1).bool()

    def function(x):
        y = layer(x, causal if norm_first else None, padding)
        return layer.self_attn(y, y, y, need_weights=norm_first)

    x = torch.randn(2, 3, 8)
    assert_close(compile_model(function)(x), function(x))
    assert get_counts() == (1, 0, 0)


def test_graph_assertion_failure_is_raised():
    def function(x):
        torch._assert_async((x > 0).all(), "negative")  # what dynamo makes of `assert`
        return x + 1

    compiled = compile_model(function)
    with expect_fallback("assert"):
        assert compiled(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="negative"):
        compiled(-torch.ones(2))


def test_out_of_range_index_raises_index_error():
    compiled = compile_model(nn.Embedding(4, 2))
    with expect_fallback("out of range"), pytest.raises(IndexError):
        compiled(torch.tensor([1, 4]))


def test_autocast_and_unsupported_dtypes_fall_back():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.autocast("cpu"), expect_fallback("autocast"):
        assert_close(compile_model(model)(x), model(x))
    with expect_fallback("unsupported type"):
        narrow = x.to(torch.float8_e5m2)
        assert_close(compile_model(lambda y: y.float())(narrow), narrow.float())


def test_bfloat16_model_is_compiled():
    model, x = nn.Linear(3, 2).bfloat16(), torch.randn(4, 3).bfloat16()
    assert_close(compile_model(model)(x), model(x))
    assert get_counts() == (1, 0, 0)


def test_shapes_beyond_specialization_limit_fall_back(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SPECIALIZATIONS", 1)
    compiled = torch.compile(lambda x: x * x.shape[0], backend="loopwright", dynamic=True)
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    with expect_fallback("shapes"):
        assert compiled(torch.ones(5000)).tolist() == [5000] * 5000


def test_unknown_option_error_suggests_name():
    with pytest.raises(Exception, match="no option 'thread'; did you mean 'threads'"):
        compile_model(lambda x: x + 1, thread=2)(torch.ones(1))


@pytest.mark.parametrize(
    ("option", "cause"), [("tuning_log", "does not exist"), ("precision", "precision")]
)
def test_invalid_option_raises_without_fallback(option, cause):
    with pytest.raises(Exception, match=cause):
        compile_model(lambda x: x + 1, **{option: "absent"})(torch.ones(1))
    assert loopwright.metrics().fallbacks == 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "f"},
        {"mode": "max-autotune"},
        {"options": {"max-autotune": True, "triton.cudagraphs": True}},
    ],
)
def test_arguments_for_inductor_are_ignored(arguments):
    compiled = torch.compile(lambda x: x + 1, backend="loopwright", **arguments)
    assert compiled(torch.ones(1)).tolist() == [2]
    assert get_counts() == (1, 0, 0)


@pytest.mark.parametrize(("options", "expected"), [({}, 2), ({"threads": 3}, 3)])
def test_default_thread_count_respects_cpu_quota(monkeypatch, options, expected):
    thread_counts, build = [], relay_like.build

    def record_build(*args, **keywords):
        thread_counts.append(keywords["threads"])
        return build(*args, **keywords)

    files = {"/proc/self/cgroup": "0::/\n", "/sys/fs/cgroup/cpu.max": "200000 100000\n"}
    monkeypatch.setattr(cpu, "_read_text", lambda path: files.get(str(path), ""))
    monkeypatch.setattr(cpu, "get_process_affinity", lambda: set(range(64)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(relay_like, "build", record_build)
    assert compile_model(lambda x: x + 1, **options)(torch.ones(1)).tolist() == [2]
    assert thread_counts == [expected]
