"""Which route a chain takes."""

import pytest
import torch
from cases import Case, kernel_job

from mcdrop import FusedMCHead
from mcdrop.run import costs, kernel
from mcdrop.run.fused import FusedAfterPrefix, FusedJob
from mcdrop.run.library import LibraryJob
from mcdrop.workloads import MAIN

A100 = costs.Gpu((8, 0), 108, 1.41e9, 2.04e12, 164 << 10)
H100 = costs.Gpu((9, 0), 132, 1.98e9, 3.35e12, 228 << 10)
RTX_4090 = costs.Gpu((8, 9), 128, 2.52e9, 1.01e12, 100 << 10)
GPUS = {"A100": A100, "H100": H100, "RTX 4090": RTX_4090}
NARROW = {"text", "tabular", "pixels"}
LARGE = {"vgg-batch", "vgg-few", "regions", "attributes", "last-layer"}
ALL = {workload.name for workload in MAIN}


@pytest.fixture(autouse=True)
def _no_route_asked_for(monkeypatch):
    monkeypatch.delenv("MCDROP_ROUTE", raising=False)


def job_of(workload, dtype, device, tf32=False):
    """Made from descriptions alone, so it needs neither the tensors nor the device."""
    with torch.device("meta"):
        module, x = workload.build()
    head = FusedMCHead(module.to(dtype).eval(), output=workload.output, samples=workload.samples)
    chain = head._engine.direct(module, head._settings, 2)[0].chain
    operands = [(t.shape, dtype, torch.device(device), t.layout) for t in (x, *module.parameters())]
    request = head._request(None, False)
    return kernel._job.__wrapped__((None, tf32), chain, head.output, request, False, *operands)


def fused_heads(*arguments):
    return {one.name for one in MAIN if isinstance(job_of(one, *arguments), FusedJob)}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("dtype", "tf32"), [(torch.float32, True), (torch.bfloat16, False)])
def test_cublas_takes_the_large_products_where_it_has_tensor_cores(monkeypatch, gpu, dtype, tf32):
    monkeypatch.setattr(costs, "gpu_of", lambda _: GPUS[gpu])
    assert NARROW <= fused_heads(dtype, "cuda:0", tf32) <= ALL - LARGE


@pytest.mark.parametrize(("gpu", "expected"), [("A100", ALL), ("H100", ALL), ("RTX 4090", NARROW)])
def test_three_tf32_products_beat_float32_except_on_a_geforce(monkeypatch, gpu, expected):
    monkeypatch.setattr(costs, "gpu_of", lambda _: GPUS[gpu])
    assert fused_heads(torch.float32, "cuda:0") == expected


def test_a_gpu_leaves_the_prefix_to_torch(monkeypatch):
    monkeypatch.setattr(costs, "gpu_of", lambda _: H100)
    kinds = {one.name: type(job_of(one, torch.float32, "cuda:0")) for one in MAIN}
    assert (kinds["text"], kinds["pixels"]) == (FusedAfterPrefix, FusedJob)


@pytest.mark.parametrize("features", [[], ["avx512_bf16"], ["avx512_bf16", "amx_bf16"]], ids=str)
def test_a_cpu_needs_amx_and_bfloat16_to_leave_the_nine_heads_to_torch(monkeypatch, features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert fused_heads(torch.float32, "cpu") == fused_heads(torch.float16, "cpu") == ALL
    assert fused_heads(torch.bfloat16, "cpu") == (NARROW if "amx_bf16" in features else ALL)


def test_each_call_reads_the_variable(device, monkeypatch):
    head, x = Case((3, 8), (0.3, 5)).build(device=device)
    means = []
    for route, kind in (("library", LibraryJob), ("fused", FusedJob), ("", FusedJob)):
        monkeypatch.setenv("MCDROP_ROUTE", route)
        means.append(head.predict(x, seed=1).mean)
        assert type(kernel_job(head, x)[0]) is kind
        assert f"the {route or 'fused'} route" in head.explain(x)
        assert head.fused
    torch.testing.assert_close(means[0], means[1])
    monkeypatch.setenv("MCDROP_ROUTE", "cublas")
    with pytest.raises(
        ValueError, match='MCDROP_ROUTE is \'cublas\'; expected "fused", "library" or'
    ):
        head.predict(x)


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        (lambda: torch.set_float32_matmul_precision("highest"), False),
        (lambda: torch.set_float32_matmul_precision("high"), True),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), True),
        (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), True),
    ],
)
def test_each_of_torchs_ways_to_allow_tf32(setting, allowed):
    class OnCuda:
        is_cuda = True

    matmuls = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [matmul.fp32_precision for matmul in matmuls]
    try:
        setting()
        assert kernel.preferences(OnCuda()) == (None, allowed)
        assert kernel.preferences(torch.empty(0)) == (None, False)
    finally:
        torch.set_float32_matmul_precision("highest")
        for matmul, precision in zip(matmuls, before):
            matmul.fp32_precision = precision
