"""`F.interpolate` against eager PyTorch. Tracing is slow, so each test exports once."""

import pytest
import torch
from torch.nn import functional as F

import relay_like
from tests.relay_like.frontend.pytorch.test_models import Function
from tests.support.tolerance import assert_close

FILTERS = [
    *({"mode": mode, "align_corners": True} for mode in ("bilinear", "bicubic")),
    *({"mode": mode} for mode in ("bilinear", "bicubic", "inter-area")),
    *({"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic", "lanczos")),
]


def create_image(shape, dtype):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def check_cases(x, cases, run=relay_like.evaluate):
    module = Function(lambda x: [F.interpolate(x, **options) for options in cases])
    results = run(*relay_like.from_pytorch(module, (x,)), {"x": x.numpy()})
    for options, actual, expected in zip(cases, results, module(x), strict=True):
        assert_close([actual], [expected.numpy()], tolerance=1e-5, label=str(options))


def run_compiled(mod, params, feeds):
    with relay_like.build(mod, params, threads=1).load(threads=1) as model:
        return model.run(feeds)


@pytest.mark.parametrize(
    ("shape", "dtype", "memory_format"),
    [
        ((1, 2, 94), torch.float32, torch.contiguous_format),
        ((1, 2, 94), torch.float64, torch.contiguous_format),
        ((2, 8, 40, 45), torch.float32, torch.contiguous_format),
        ((2, 8, 40, 45), torch.float32, torch.channels_last),
        ((1, 3, 40, 45), torch.uint8, torch.channels_last),
        ((1, 5, 3, 26, 40), torch.float16, torch.channels_last_3d),
    ],
)
def test_nearest_modes_match_eager(shape, dtype, memory_format):
    targets = [{"scale_factor": scale} for scale in (2.01, 1.02, 0.7, 1.3)]
    targets += [{"size": 41}, {"scale_factor": 2.01, "recompute_scale_factor": True}]
    cases = [
        {"mode": mode, **target} for mode in ("nearest", "nearest-exact") for target in targets
    ]
    check_cases(create_image(shape, dtype).contiguous(memory_format=memory_format), cases)


def test_saved_dynamic_program_preserves_memory_format(tmp_path):
    x = create_image((3, 8, 40, 40), torch.float32).contiguous(memory_format=torch.channels_last)
    module = Function(lambda x: F.interpolate(x, scale_factor=2.01))
    program = torch.export.export(module, (x[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "m.pt2")
    imported = relay_like.from_pytorch(tmp_path / "m.pt2", shape={"x": x.shape})
    assert_close(relay_like.evaluate(*imported, {"x": x.numpy()}), [module(x).numpy()], tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_interpolation_filters_match_eager(dtype):
    targets = [{"scale_factor": scale} for scale in (1.1, (1.1, 2.3), (0.6, 0.45))]
    targets += [{"size": (3, 1)}, {"scale_factor": 1.7, "recompute_scale_factor": True}]
    check_cases(create_image((1, 4, 7, 9), dtype), [a | b for a in FILTERS for b in targets])


def test_compiled_uint8_bicubic_matches_eager():
    cases = [{"mode": "bicubic", "size": (11, 20)}]
    check_cases(create_image((1, 3, 7, 9), torch.uint8), cases, run_compiled)


@pytest.mark.parametrize(("mode", "shape"), [("linear", (1, 2, 7)), ("trilinear", (1, 2, 3, 7, 9))])
def test_1d_and_3d_linear_and_area_modes_match_eager(mode, shape):
    filters = [{"mode": mode}, {"mode": mode, "align_corners": True}, {"mode": "area"}]
    targets = [{"scale_factor": 1.1}, {"scale_factor": 2.3}, {"size": 2}]
    check_cases(create_image(shape, torch.float32), [a | b for a in filters for b in targets])
