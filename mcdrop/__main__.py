"""`python -m mcdrop`: says what was built, checks each kernel, and times one head or nine."""

import argparse
import platform
import sys
from importlib.metadata import version

import torch
from torch import Tensor, nn

from . import FusedMCHead, benchmark, reference
from .baseline import BatchedHead, milliseconds
from .capture.passes import Arguments
from .core.native import IS_BUILT, NOT_BUILT, _native, device_obstacle
from .run import first_use
from .run.kernel import ROUTES

ROWS, SAMPLES, TOLERANCE = 16, 100, 1e-5


def _make_head(device: str) -> tuple[nn.Sequential, FusedMCHead, Tensor]:
    torch.manual_seed(0)
    hidden = [nn.Linear(512, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 512), nn.ReLU()]
    module = nn.Sequential(*hidden, nn.Dropout(), nn.Linear(512, 10)).to(device).eval()
    head = FusedMCHead(module, output="softmax", samples=SAMPLES)
    return module, head, torch.randn(ROWS, 512, device=device)


def _error(device: str, instruction_set: int) -> float:
    module, head, x = _make_head(device)
    expected = [field for field in reference.predict(head, x, seed=1) if field is not None]
    arguments = Arguments((x,), {})
    found = head._engine.direct_route(module, head._settings, arguments)
    assert found is not None
    request = head._request(None, False)
    whole = found[0].program(False, request).whole
    assert whole is not None
    x, *tensors = operands = whole.operands(found[0].tensors)
    results = whole.job(operands, False, request).run(
        x, tensors, head._masks(arguments, 1, 0), 0, instruction_set
    )
    return float(torch.stack([(a - b).abs().max() for a, b in zip(results, expected)]).max())


def _check(name: str, device: str, instruction_set: int = 0) -> bool:
    errors = {}
    for route in ROUTES:
        with benchmark.on_route(route):
            errors[route] = _error(device, instruction_set)
    passed = all(error < TOLERANCE for error in errors.values())
    found = ", ".join(f"{route} within {error:.0e}" for route, error in errors.items())
    print(f"  {name:9} {'ok' if passed else 'WRONG'}: {found} of the float64 reference")
    return passed


def _time(device: str) -> None:
    module, head, x = _make_head(device)
    ours = milliseconds(head.predict, x)
    theirs = milliseconds(BatchedHead(module, "softmax", SAMPLES), x)
    print(f"  {device:9} {ours:.3g} ms; batched PyTorch {theirs:.3g} ms ({theirs / ours:.1f}×)")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m mcdrop", description="Checks and times mcdrop.")
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="time both routes and PyTorch on nine heads, on the GPU or else the CPU, and write "
        "the times to a new JSON file in the current folder (about two minutes)",
    )
    parser.add_argument("--small", action="store_true", help="try the benchmark at tiny sizes")
    options = parser.parse_args()
    if options.small and not options.benchmark:
        parser.error("--small goes with --benchmark")
    return options


@torch.no_grad()
def main() -> int:
    options = _options()
    print(
        f"mcdrop {version('mcdrop')}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    if not IS_BUILT:
        print(NOT_BUILT)
        return 1
    print(f"CPU kernels: {', '.join(_native.INSTRUCTION_SETS)}; {torch.get_num_threads()} threads")
    print(f"CUDA kernel: {_native.CUDA_BUILD or 'not built'}")
    devices, passed = ["cpu"], []
    if not torch.cuda.is_available():
        print("GPU: torch sees none")
    else:
        gpu = torch.device("cuda", torch.cuda.current_device())
        could_run = not device_obstacle(gpu)
        obstacle = first_use.obstacle(gpu)
        passed.append(not (could_run and obstacle))
        print(f"GPU: {torch.cuda.get_device_name()}" + (obstacle and f", unused: {obstacle}"))
        devices += [] if obstacle else ["cuda"]

    print("\nChecks")
    passed += [_check(name, "cpu", index) for index, name in enumerate(_native.INSTRUCTION_SETS)]
    passed += [_check(device, device) for device in devices[1:]]
    if options.benchmark:
        passed.append(benchmark.run(devices[-1], options.small, all(passed)))
    else:
        print(f"\nTime for 512 → 512 → 512 → 10, p = 0.5, {ROWS} rows, T = {SAMPLES}")
        for device in devices:
            _time(device)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
