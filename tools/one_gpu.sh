#!/bin/bash
#SBATCH --gpus=1 --cpus-per-task=16 --mem=64G --time=24:00:00
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
#
# Every stage on one GPU. From the project's folder, with its environment active:
#
#     sbatch tools/one_gpu.sh --data DIR
#
# The arguments are the flags for the data. DESCRIBE, PRETRAIN and FINETUNE hold further flags for
# one command each. If DESCRIPTIONS names a folder of descriptions, nothing is described.
source tools/jobs.sh
out=${OUT:-runs/mmslt}

if [[ -z ${DESCRIPTIONS:-} ]]; then
  run describe.py "$@" --out "$out" ${DESCRIBE:-}
fi
run pretrain.py "$@" --out "$out" --descriptions-from "${DESCRIPTIONS:-$out}" ${PRETRAIN:-}
run finetune.py --out "$out" ${FINETUNE:-}
run evaluate.py --out "$out"
