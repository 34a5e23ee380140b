"""Builds and runs the kernels as programs of their own, from the sources in the repository."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from mcdrop import Prediction, kernel, ops
from mcdrop.chain import OUTPUTS, run_steps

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
    x, chain, seed, sampling = head._prepare(x, None, call["seed"], call["row_offset"])
    results = [result.fill_(math.nan) for result in ops._allocate(x, chain, sampling, draws)]
    if as_cuda:
        once, chain = chain.split()
        x = run_steps(x, once)
    *leading, width = x.shape
    words = [kernel.DTYPES[x.dtype], width, math.prod(leading[:1]), math.prod(leading[1:])]
    words += [OUTPUTS.index(sampling.output), sampling.samples, sampling.row_offset]
    words += [int(sampling.shared_masks), sampling.z, misaligned * x.itemsize, len(chain.steps)]
    weights = iter(chain.weights)
    for step in chain.steps:
        words += [*step, len(next(weights))] if step.name == "linear" else step
    files = {"input": x, "seed": seed}
    for name, tensors in (("weight", chain.weights), ("bias", chain.biases), ("result", results)):
        files |= {f"{name}{i}": tensor for i, tensor in enumerate(tensors) if tensor is not None}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.txt").write_text(" ".join(map(str, [*words, len(results)])))
        for name, tensor in files.items():
            tensor.flatten().view(torch.uint8).numpy().tofile(folder / name)
        printed = execute(*command, folder, *arguments)
        for index, result in enumerate(results):
            stored = torch.from_file(str(folder / f"result{index}"), size=result.numel())
            result.copy_(stored.view(result.shape))
    return (results[0] if draws else Prediction(*results)), printed


class Emulator:
    """The CUDA kernels for one dtype, compiled for the host."""

    def __init__(self, folder, dtype, sanitizer, sources=SOURCES):
        self.program = folder / "run_cuda"
        machine = folder / "machine.o"
        execute("g++", *FLAGS, "-O2", "-c", TESTS / "emulator/machine.cpp", "-o", machine)
        execute(
            *[
                "g++",
                *FLAGS,
                "-O1",
                *sanitizer,
                "-DMCDROP_EMULATED",
                f"-DELEMENT={ELEMENTS[dtype]}",
            ],
            *[f"-I{TESTS / 'emulator'}", f"-I{sources}", TESTS / "native/run_cuda.cpp", machine],
            *["-o", self.program],
        )

    def run(self, head, x, call, draws=False, misaligned=False, **options):
        """The result, and a report of the plan and the counts."""
        arguments = [
            f"{name}={int(value) if isinstance(value, bool) else value}"
            for name, value in options.items()
        ]
        # ThreadSanitizer cannot start under the address randomisation of recent kernels.
        command = ["setarch", "-R", self.program]
        result, printed = run_job(
            command, head, x, *arguments, draws=draws, misaligned=misaligned, as_cuda=True, **call
        )
        return result, json.loads(printed)
