#!/usr/bin/env bash
# On a machine with a GPU: builds for that GPU, then runs the self-check, the GPU tests, the commands on real photos,
# compute-sanitizer and the benchmarks, one at a time. Whatever fails or stops it, it ends with a table of what it has.
# Needs no network, but the packages of `.[test]`. Arguments go to the benchmarks: for example, -k nms --wide.
#   OUT     where logs and results go (build/gpu-check)
#   BUDGET  seconds for all steps together (560); a step that no longer fits is listed as not run
#   STEPS   a pattern that selects steps after the build, such as 'tests|memcheck' (all)
set -uo pipefail
cd "$(dirname "$0")/.."

out=${OUT:-build/gpu-check}
export YOLO_CUDA_DATA=${YOLO_CUDA_DATA:-$PWD/real-data}
for needed in darknet/yolov3-tiny.weights bccd/Annotations; do
  [ -e "$YOLO_CUDA_DATA/$needed" ] || { echo "missing $YOLO_CUDA_DATA/$needed: set YOLO_CUDA_DATA" >&2; exit 1; }
done
TORCH_CUDA_ARCH_LIST=$(python -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())' 2>/dev/null) ||
  { echo "torch finds no GPU" >&2; exit 1; }
export TORCH_CUDA_ARCH_LIST
scratch=$(mktemp -d)
mkdir -p "$out" && rm -f "$out/results.json"
printf '| step | result | time | last line |\n| --- | --- | --- | --- |\n' > "$out/steps.md"

finish() {
  rm -rf "$scratch"
  [ -s "$out/results.json" ] && python -m bench.report "$out/results.json"
  echo && cat "$out/steps.md"
  ! grep -q '| FAILED' "$out/steps.md" || exit 1
}
trap finish EXIT
trap 'kill $(jobs -p) 2> /dev/null; echo "| stopped | FAILED | | |" >> "$out/steps.md"; exit' INT TERM

# step NAME SECONDS COMMAND...
step() {
  local name=$1 limit=$2 started=$SECONDS left=$((${BUDGET:-560} - SECONDS)) verdict=passed log=$out/$1.log
  [[ $name = build || $name =~ ${STEPS:-.} ]] || return 0
  : > "$log"
  if ((left < 10)); then
    verdict="not run: no time left; use STEPS=$name"
  elif ! command -v "$3" > /dev/null; then
    verdict="not run: $3 is not installed"
  else
    # After an interrupt, pytest still prints its failures and writes the timings that it has.
    timeout --signal=INT --kill-after=10 $((limit < left ? limit : left)) "${@:3}" > "$log" 2>&1 &
    wait $!  # in the background, or a signal would have to wait for the step
    case $? in
      0) ;;
      124 | 137) verdict="FAILED: out of time" ;;
      *) verdict=FAILED ;;
    esac
    grep -qiE '^=+ .*(device not supported|failed to initialize)' "$log" && verdict="not run: it refused the device"
  fi
  echo "| $name | $verdict | $((SECONDS - started)) s | $(tail -n 1 "$log" | cut -c 1-90) |" | tee -a "$out/steps.md"
  [[ $verdict = passed ]]
}

# Without the caching allocator each tensor is an allocation of its own, so that overruns show.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$1" 60 compute-sanitizer --tool "$1" --error-exitcode 1 "${@:2}" \
    python -m yolo_cuda info --device cuda
}

CUDAFLAGS="-lineinfo -Xptxas -v" step build 200 python setup.py build_ext --inplace || exit 1
weights=$YOLO_CUDA_DATA/darknet/yolov3-tiny.weights
step self-check 60 python -m yolo_cuda info --device cuda
YOLO_CUDA_HUGE=1 step tests 240 python -m pytest -q tests -m cuda --continue-on-collection-errors
step detect 60 python -m yolo_cuda detect "$YOLO_CUDA_DATA/darknet/images" --weights "$weights" --device cuda \
  --out "$scratch/detect"
step train 90 python -m yolo_cuda train "$YOLO_CUDA_DATA/bccd" --weights "$weights" --epochs 3 --device cuda \
  --out "$scratch/train"
sanitize memcheck --kernel-name kns=yolo
# Whole-model compilation alone takes minutes.
[ $# -gt 0 ] || set -- -k "not (model and compile)"
step benchmarks 240 python -m pytest -q bench --benchmark-quiet --benchmark-json "$out/results.json" "$@"
sanitize racecheck --kernel-name kns=yolo
sanitize synccheck --kernel-name kns=yolo
sanitize initcheck  # must see torch's kernels too, because they write our inputs
exit 0
