#!/usr/bin/env bash
# Builds mcdrop for this machine's GPU, tests it, times it and runs compute-sanitizer.
#
#   tests/gpu.sh [--out FOLDER] [--seconds N] [--cpu] [STAGE ...]
#
#   --out      where each stage's log and results go as they come (build/gpu)
#   --seconds  when to interrupt the running stage and start no other (540)
#   --cpu      a rehearsal, with the benchmarks on the CPU at tiny sizes
#
# The stages, most valuable first. With none named, it takes all of them in this order.
#
#   build      the extension, in place and for this GPU alone; all the others need it
#   check      python -m mcdrop
#   benchmark  python -m mcdrop --benchmark
#   kernels    the hardware's primitives, and each kernel's results, streams and graphs
#   memcheck   compute-sanitizer on each kernel, as are racecheck and synccheck
#   float32    the nine heads against PyTorch with CUDA graphs, as are bfloat16 and tf32
#   networks   the nine networks against uncompiled PyTorch
#   tests      the other tests that need a GPU
#
# It exits with 1 if a stage failed, or else with 124 if time ran out. It uses no network. It needs
# the CUDA toolkit on PATH, and a $PYTHON (python3) with the `test` and `bench` extras' packages.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
all=(build check benchmark kernels memcheck float32 bfloat16 networks tests racecheck synccheck tf32)
out=$root/build/gpu seconds=540 python=${PYTHON:-python3} stages=()
device=cuda sizes=()
grace=20 # seconds between interrupting a stage and killing it

refuse() {
  echo "tests/gpu.sh: $1" >&2
  exit 2
}

while [ $# -gt 0 ]; do
  case $1 in
    --out) out=$(realpath -m "${2:?--out needs a folder}") && shift ;;
    --seconds) seconds=${2:-} && shift ;;
    --cpu) device=cpu sizes=(--small) ;;
    *)
      [[ " ${all[*]} " = *" $1 "* ]] || refuse "there is no stage $1; the stages are: ${all[*]}"
      stages+=("$1")
      ;;
  esac
  shift
done
[[ $seconds =~ ^[1-9][0-9]*$ ]] || refuse "--seconds needs a whole number above 0"
[ ${#stages[@]} -gt 0 ] || stages=("${all[@]}")
mkdir -p "$out" && cd "$root" || exit
export PYTHONPATH="$root:$root/tests${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

# SIGINT, because Python answers it with a traceback and pytest with its summary.
in_time() { timeout --signal INT --kill-after $grace "$left" "$@"; }
pytest=("$python" -m pytest -v -p interruptible -p no:cacheprovider)
hardware=(tests/csrc/test_primitives.py tests/run/test_hardware.py)

run_stage() {
  case $1 in
    build)
      local arch
      arch=$(in_time "$python" -c 'import torch; print(*torch.cuda.get_device_capability(), sep="")') &&
        left=$((seconds > SECONDS ? seconds - SECONDS : 1)) &&
        MCDROP_CUDA=1 MCDROP_CUDA_ARCHS=$arch in_time "$python" setup.py -q egg_info build_ext --inplace
      ;;
    check) in_time "$python" -m mcdrop ;;
    benchmark) (cd "$out" && in_time "$python" -m mcdrop --benchmark) ;;
    kernels) in_time "${pytest[@]}" -m cuda "${hardware[@]}" ;;
    tests) in_time "${pytest[@]}" -m cuda tests "${hardware[@]/#/--ignore=}" ;;
    memcheck | racecheck | synccheck)
      # Without torch's caching allocator, each tensor is an allocation that memcheck can bound.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 in_time compute-sanitizer --tool "$1" --error-exitcode 1 \
        --kernel-name kns=mcdrop "${pytest[@]}" tests/run/test_hardware.py::test_each_kernel
      ;;
    float32 | bfloat16 | tf32)
      # One compiled opponent, since each takes nine cold compiles. `pytest bench` has them all.
      in_time "${pytest[@]}" bench/test_heads.py "${sizes[@]}" -k "$1 and $device and not compiled and not autotuned" \
        --results "$out/$1.json" --benchmark-columns median
      ;;
    networks)
      in_time "${pytest[@]}" bench/test_networks.py "${sizes[@]}" -k "nine and $device and not compiled" \
        --results "$out/$1.json" --benchmark-columns median
      ;;
  esac
}

status=0
for stage in "${stages[@]}"; do
  start=$SECONDS left=$((seconds - SECONDS))
  if [ $left -le 0 ] || [ -n "${stopped:-}" ]; then
    echo "$stage: not started" | tee -a "$out/summary.txt"
    [ $status != 0 ] || status=124
    continue
  fi
  run_stage "$stage" >"$out/$stage.log" 2>&1
  code=$?
  # 137 is a kill, which before the deadline is more likely for lack of memory.
  if [ $code = 124 ] || { [ $code = 137 ] && [ $SECONDS -ge "$seconds" ]; }; then
    verdict="ran out of time" stopped=1
    [ $status != 0 ] || status=124
  elif [ $code != 0 ]; then
    verdict="failed with status $code" status=1
    [ "$stage" != build ] || stopped=1
  else
    verdict=passed
  fi
  tail -n 12 "$out/$stage.log" | cut -c -200
  echo "$stage: $verdict after $((SECONDS - start)) s" | tee -a "$out/summary.txt"
done
exit $status
