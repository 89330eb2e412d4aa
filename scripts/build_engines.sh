#!/usr/bin/env bash
# Builds engines for each precision and size, with a JSON report for each.
# The model is calibrated once, and each ONNX file serves every size that it can.
#
#   scripts/build_engines.sh --backend tensorrt
#   PRECISIONS="int8:3 fp8" SIZES=1024x1024 scripts/build_engines.sh --target sm89
#
# Arguments go to `bytefusion build`. A precision is FORMAT or FORMAT:LEVEL; a size is WIDTHxHEIGHT,
# and either side may be a range for one dynamic engine, as in 768-1344x768-1344.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
[ -x "$python" ] || python=${PYTHON:-python3}
reports=${REPORTS:-output/builds}

for precision in ${PRECISIONS:-fp16 int8 fp8}; do
  flags=("--${precision%%:*}")
  [[ $precision != *:* ]] || flags+=(--quant-level "${precision#*:}")
  for size in ${SIZES:-1024x1024 1344x768}; do
    echo "== $precision at $size"
    "$python" "$root/cli.py" build "${flags[@]}" --width "${size%x*}" --height "${size#*x}" \
      --report "$reports/${precision/:/-}-$size.json" "$@"
  done
done
