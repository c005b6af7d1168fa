#!/usr/bin/env bash
# On a machine with a GPU: builds for that GPU, runs the GPU tests, compute-sanitizer and the benchmarks, and prints one
# table. Needs no network, but the packages of `.[test]`. Logs and results go to $OUT (default build/gpu-check).
# The steps' time limits add up to under 8 minutes. Arguments go to the benchmarks: for example, -k nms --wide.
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
mkdir -p "$out" && rm -f "$out"/*.verdict "$out/results.json"

# step NAME SECONDS COMMAND...
step() {
  local name=$1 limit=$2 started=$SECONDS verdict=passed
  timeout --signal=INT --kill-after=5 "$limit" "${@:3}" > "$out/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict=FAILED ;;
  esac
  if [ "$3" = compute-sanitizer ]; then
    command -v compute-sanitizer > /dev/null || verdict="not run: compute-sanitizer is not installed"
    grep -qiE 'device not supported|failed to initialize' "$out/$name.log" && verdict="not run: it refused the device"
  fi
  echo "| $name | $verdict | $((SECONDS - started)) s | $(tail -n 1 "$out/$name.log" | cut -c 1-90) |" > "$out/$name.verdict"
  [[ $verdict != FAILED* ]]
}

if CUDAFLAGS="-lineinfo -Xptxas -v" step 1-build 70 python setup.py build_ext --inplace; then
  YOLO_CUDA_HUGE=1 step 2-kernel-tests 150 python -m pytest -q tests/ops -k "cuda and not emulated" &
  step 2-other-tests 150 python -m pytest -q tests --ignore tests/ops --ignore tests/test_docs.py &
  for tool in memcheck racecheck initcheck synccheck; do
    # Without the caching allocator each tensor is an allocation of its own, so that overruns show. initcheck must see
    # torch's kernels too, because they write our inputs.
    only_ours=(--kernel-name kns=yolo)
    [ $tool = initcheck ] && only_ours=()
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "3-$tool" 150 compute-sanitizer --tool $tool --error-exitcode 1 "${only_ours[@]}" \
      python -m pytest -q tests/ops/test_{decode,loss,ratio_loss,nms,postprocess,norm_act}.py \
      -k "cuda and (edges or box_counts or shapes or test_sizes)" &
  done
  wait
  # Whole-model compilation alone takes minutes.
  [ $# -gt 0 ] || set -- -k "not (model and compile)"
  step 4-benchmarks 240 python -m pytest -q bench --benchmark-quiet --benchmark-json "$out/results.json" "$@"
fi

[ -s "$out/results.json" ] && python -m bench.report "$out/results.json"
printf '\n| step | result | time | last line |\n| --- | --- | --- | --- |\n'
cat "$out"/*.verdict
! grep -q '| FAILED' "$out"/*.verdict
