"""Builds mcdrop._native with ninja. The module links no libtorch, so it serves any torch release.

MCDROP_CUDA         1: fail without nvcc; 0: leave the CUDA kernel out; unset: build it if possible
MCDROP_CUDA_ARCHS   such as "80 90"; the default is one of each family that nvcc knows
MCDROP_STRICT       1: compiler warnings, register spills and local memory are errors
MCDROP_WHEEL        1: link no OpenMP runtime, and use the one that torch has loaded

Where the tools are missing, the package is installed without its kernels.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
STRICT = os.environ.get("MCDROP_STRICT") == "1"
CXX = shlex.split(os.environ.get("CXX", "c++"))
HOST = [*CXX, "-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fopenmp", "-fno-math-errno"]
PYTHON_HEADERS = ["-isystem", sysconfig.get_path("include")]
OPENMP_RUNTIME = [] if os.environ.get("MCDROP_WHEEL") == "1" else ["-fopenmp"]
PROBE = """
#include <Python.h>
#include <omp.h>
#include <optional>
std::optional<int> threads() { return omp_get_max_threads(); }
"""

# csrc/cpu/dispatch.h asks the processor for the same features.
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mpopcnt"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"baseline": [], "avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
}


# The oldest release with nvcc on PyPI, so that every driver of that family can run its PTX.
NVCC_PARTS = ["cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm"]
NVCC_PACKAGES, NVCC_DRIVER = [f"nvidia-{part}==13.0.*" for part in NVCC_PARTS], 13000


def missing_tools() -> str:
    """Judged by a program that is none of ours, so that a fault in the kernels fails the build."""
    if sys.platform != "linux":
        return f"they are written for Linux, and this is {sys.platform}"
    if shutil.which(CXX[0]) is None:
        return f"there is no compiler called {CXX[0]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [*HOST, *PYTHON_HEADERS, "-shared", "-xc++", "-", "-o", f"{folder}/probe.so"]
        probe = subprocess.run(command, input=PROBE, text=True, capture_output=True)
    return f"{CXX[0]} fails on a small program\n{probe.stderr}" if probe.returncode else ""


def extensions() -> list[Extension]:
    cause = missing_tools()
    if not cause:
        return [Extension("mcdrop._native", [])]
    message = f"mcdrop's kernels cannot be built, because {cause}"
    if STRICT or "1" in (os.environ.get("MCDROP_CUDA"), os.environ.get("MCDROP_WHEEL")):
        sys.exit(message)
    print(message, file=sys.stderr)
    return []


def driver_version() -> int:
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def toolkit_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(places))


def build_requirements() -> list[str]:
    """A machine with a driver but no toolkit gets the compiler from PyPI."""
    wanted = os.environ.get("MCDROP_CUDA") != "0" and toolkit_nvcc() is None
    return NVCC_PACKAGES if wanted and driver_version() >= NVCC_DRIVER else []


def packaged_nvcc() -> str | None:
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        return shutil.which(str(package.locate_file("nvidia/cu13/bin/nvcc")))
    return None


def find_nvcc() -> str | None:
    wanted = os.environ.get("MCDROP_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"MCDROP_CUDA is {wanted!r}; expected 0 or 1")
    if wanted == "0":
        return None
    nvcc = toolkit_nvcc() or (packaged_nvcc() if build_requirements() else None)
    if nvcc is None and wanted == "1":
        sys.exit("MCDROP_CUDA=1, but nvcc was not found: put it on PATH, or set CUDA_HOME")
    return nvcc


def architectures(nvcc: str) -> list[str]:
    chosen = [f"sm_{arch}" for arch in os.environ.get("MCDROP_CUDA_ARCHS", "").split()]
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return chosen or [arch for arch in ("sm_80", "sm_90", "sm_100", "sm_120") if arch in known]


def cuda_compiler(nvcc: str) -> list[str]:
    targets = architectures(nvcc)
    strict = ["-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror"]
    return [
        *[nvcc, "-std=c++17", "-O3", f"-I{SOURCES / 'cuda'}", "--threads=0"],
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        f"-gencode=arch=compute_80,code=[{','.join(targets)},compute_80]",
        f'-DMCDROP_CUDA_TARGETS="{" ".join(targets)} and PTX"',
        *(strict if STRICT else []),
    ]


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        host = [*HOST, *(["-Wall", "-Wextra", "-Werror"] if STRICT else [])]
        bindings = [*host, "-isystem", pybind11.get_include(), *PYTHON_HEADERS]
        objects = {}
        if nvcc:
            objects["cuda.o"] = ("cuda/launch.cu", cuda_compiler(nvcc))
            objects["cuda_stages.o"] = ("cuda/stage_launch.cu", cuda_compiler(nvcc))
            bindings.append("-DMCDROP_WITH_CUDA")
        objects["bindings.o"] = ("bindings.cpp", bindings)
        for name, flags in INSTRUCTION_SETS.get(platform.machine(), {"baseline": []}).items():
            for part in ("kernel", "passes", "sequences", "convolution"):
                command = [*host, *flags, f"-DMCDROP_{part.upper()}={name}_{part}"]
                objects[f"{name}_{part}.o"] = (f"cpu/{part}.cpp", command)
        # nvcc links its runtime statically. Hiding those symbols keeps them apart from torch's.
        link = [nvcc] if nvcc else [*CXX]
        link += [f"-Xcompiler={flag}" if nvcc else flag for flag in OPENMP_RUNTIME]
        if nvcc:  # where the compiler from PyPI keeps that runtime
            link.append(f"-L{Path(nvcc).resolve().parents[1] / 'lib'}")
        link += ["-shared", "-Xlinker", "--exclude-libs=ALL"]

        def quoted(words: list[str]) -> str:
            return ninja.escape(shlex.join(words))

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=sys.maxsize)  # type: ignore[arg-type]
            writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", "$tool $in -o $out")
            for name, (source, command) in objects.items():
                tool = {"tool": quoted(command)}
                writer.build([name], "compile", [str(SOURCES / source)], variables=tool)
            writer.build(["native.so"], "link", list(objects), variables={"tool": quoted(link)})
        program = shutil.which("ninja", path=os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()]))
        subprocess.run([program or "ninja", "-C", folder], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "native.so", target)


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=build_requirements(),
)
