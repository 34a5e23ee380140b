"""Builds and runs the kernels as programs of their own, from the sources in the repository."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from cases import kernel_job

from mcdrop import Prediction
from mcdrop.capture.passes import Arguments

TESTS = Path(__file__).parent
SOURCES = TESTS.parent / "csrc"
FLAGS = ["-std=c++17", "-g1", "-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing"]
ADDRESS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ELEMENTS = {torch.float32: "float", torch.bfloat16: "Bfloat16", torch.float16: "Float16"}
ENVIRONMENT = os.environ | {
    # AddressSanitizer is not told of the emulator's stacks.
    "ASAN_OPTIONS": "detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",
}


class ProgramError(Exception):
    pass


def execute(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode:
        raise ProgramError(f"exit status {done.returncode}\n{done.stderr[:6000]}")
    return done.stdout


def run_job(command, head, x, *arguments, draws=False, misaligned=False, as_cuda=False, **call):
    """The program's result for `head.predict` or `head.sample`, and what it printed."""
    job, (x, *tensors) = kernel_job(head, x, draws, as_cuda)
    masks = head._masks(Arguments((x,), {}), call["seed"], call["row_offset"])
    results, printed = run_program(command, job, [x, *tensors], masks, arguments, misaligned)
    return (results[0] if draws else Prediction(*results)), printed


def run_program(command, job, operands, masks, arguments, misaligned=False):
    """The job's results, and what the program printed."""
    x, *tensors = operands
    results = [result.fill_(math.nan) for result in job.allocate(x)]
    dtype, width, steps, rows, positions, output, samples, shared, z, sampled = job.sizes.values()
    tensors = job.operands(x, tensors)
    has_norms = any(name.endswith("norm") for name, _, _ in steps)
    misalignment = misaligned * (4 if has_norms else x.itemsize)
    words = [dtype, width, rows, positions, output, samples, int(shared), z, int(sampled)]
    words += [masks.row_offset]
    words += [misalignment, len(tensors), len(results), len(steps)]
    words += [word for step in steps for word in step]
    files = {"seed": masks.seed}
    if masks.row_indices is not None:
        files["row_indices"] = masks.row_indices
    for name, group in (("tensor", tensors), ("result", results)):
        files |= {f"{name}{i}": tensor for i, tensor in enumerate(group) if tensor is not None}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.txt").write_text(" ".join(map(str, words)))
        for name, tensor in files.items():
            tensor.flatten().view(torch.uint8).numpy().tofile(folder / name)
        printed = execute(*command, folder, *arguments)
        for index, result in enumerate(results):
            stored = torch.from_file(str(folder / f"result{index}"), size=result.numel())
            result.copy_(stored.view(result.shape))
    return results, printed


def build_emulated(folder, name, *flags):
    machine = folder / "machine.o"
    execute("g++", *FLAGS, "-O2", "-c", TESTS / "emulator/machine.cpp", "-o", machine)
    flags = [*FLAGS, "-O1", *flags, "-DMCDROP_EMULATED", f"-I{TESTS / 'emulator'}", f"-I{SOURCES}"]
    execute("g++", *flags, TESTS / f"native/{name}.cpp", machine, "-o", folder / name)
    return folder / name


def emulator_command(program, options):
    """What comes before the job's folder, and what comes after it."""
    arguments = [
        f"{name}={int(value) if isinstance(value, bool) else value}"
        for name, value in options.items()
    ]
    # ThreadSanitizer cannot start under the address randomisation of recent kernels.
    return ["setarch", "-R", program], arguments


def run_emulated(program, head, x, call, draws=False, misaligned=False, **options):
    """The result, and the program's report."""
    command, arguments = emulator_command(program, options)
    result, printed = run_job(
        command, head, x, *arguments, draws=draws, misaligned=misaligned, as_cuda=True, **call
    )
    return result, json.loads(printed)


class Emulator:
    """The CUDA kernels for one dtype, compiled for the host."""

    def __init__(self, folder, dtype, sanitizer):
        element = f"-DELEMENT={ELEMENTS[dtype]}"
        self.program = build_emulated(folder, "run_cuda", *sanitizer, element)

    def run(self, head, x, call, draws=False, misaligned=False, **options):
        """The result, and a report of the plan and the counts."""
        return run_emulated(self.program, head, x, call, draws, misaligned, **options)
