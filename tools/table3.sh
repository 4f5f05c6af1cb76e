#!/bin/bash
#SBATCH --array=0-14 --gpus=1 --cpus-per-task=16 --mem=64G --time=24:00:00
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
#
# The five rows of the paper's Table 3, with three seeds each. From the project's folder:
#
#     bash tools/table3.sh --data features      one run after another
#     sbatch tools/table3.sh --data features    a job for each
#
# The arguments go to each run's first stage. PRETRAIN and FINETUNE hold further flags for one stage.
source tools/jobs.sh

flags_of_row=(
  [1]="--from-scratch --no-descriptions"
  [2]="--from-scratch --no-mapper"
  [3]="--align none"
  [4]="--no-mapper"
  [5]=""
)

for job in ${SLURM_ARRAY_TASK_ID:-$(seq 0 14)}; do
  row=$((job % 5 + 1))
  seed=$((job / 5))
  out=${OUT:-runs/table3}/row$row-seed$seed

  if ((row <= 2)); then  # these have no stage 1
    run finetune.py "$@" --out "$out" --seed $seed ${flags_of_row[row]} ${FINETUNE:-}
  else
    run pretrain.py "$@" --out "$out" --seed $seed ${flags_of_row[row]} ${PRETRAIN:-}
    run finetune.py --out "$out" ${FINETUNE:-}
  fi
  run evaluate.py --out "$out"
done
