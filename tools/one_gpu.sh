#!/bin/bash
#SBATCH --gpus=1 --cpus-per-task=16 --mem=64G --time=24:00:00
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
#
# Every stage on one GPU. From the project's folder, with its environment active:
#
#     sbatch tools/one_gpu.sh --data DIR
#
# The arguments go to every command, so they are flags for the data. The variables DESCRIBE,
# PRETRAIN, FINETUNE and EVALUATE hold further flags for one command. DESCRIBE=no leaves that one out.
source tools/jobs.sh
out=${OUT:-runs/mmslt}

if [[ ${DESCRIBE:-} != no ]]; then
  run describe.py "$@" --out "$out" ${DESCRIBE:-}
fi
run pretrain.py "$@" --out "$out" ${PRETRAIN:-}
run finetune.py "$@" --out "$out" ${FINETUNE:-}
run evaluate.py "$@" --out "$out" ${EVALUATE:-}
