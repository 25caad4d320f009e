#!/usr/bin/env bash
# Runs the training benchmark, compiled pairs first, and then the GPU tests, offline and within 9 minutes. If
# CLOZEKIT_DATA is set, a scored run on real data accompanies the tests. Results are streamed to OUT.
# Usage: benchmarks/gpu.sh [OUT [DEVICE [options of benchmarks.speed.training]]].
# DEVICE=cpu tests this script without a GPU, and without its timeouts and the real data.
set -uo pipefail
cd "$(dirname "$0")/.."
output_directory=${1:-runs/gpu} device=${2:-cuda} python=${PYTHON:-python3} data_directory=${CLOZEKIT_DATA:-}
mkdir -p "$output_directory"
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}"
unset CLOZEKIT_DATA

# Usage: run_logged SECONDS FILE PYTHON_ARGUMENTS...
run_logged() {
  local timeout_seconds=$1
  [ "$device" = cpu ] && timeout_seconds=0
  timeout "$timeout_seconds" "$python" "${@:3}" 2>&1 | tee "$output_directory/$2"
}

status=0 marker=gpu minutes=6.5
[ "$device" = cpu ] && marker='not gpu' minutes=600 data_directory=
run_logged 410 benchmark.md -m benchmarks.speed.training --device "$device" --minutes $minutes "${@:3}" || status=1
if [ -n "$data_directory" ]; then
  run_logged 130 real-data.md -m benchmarks.quality.from_scratch --device "$device" --data "$data_directory" &
fi
xdist_flags=$("$python" -c 'import xdist; print("-n 8")' 2> /dev/null)
OMP_NUM_THREADS=1 run_logged 130 tests.txt -m pytest -q -m "$marker" $xdist_flags \
  tests/{integration/test_gpu,unit/modeling/test_attention,parity/test_encoder}.py || status=1
[ -z "$data_directory" ] || wait $! || status=1
exit $status
