#!/bin/bash
#SBATCH --array=0-14 --gpus=1 --cpus-per-task=16 --mem=64G --time=24:00:00
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
#
# The five rows of the paper's Table 3, with three seeds each. From the project's folder:
#
#     bash tools/table3.sh --data features      one run after another
#     sbatch tools/table3.sh --data features    a job for each
#
# The arguments go to every command, so they are flags for the data. The variable NETWORK holds flags
# for each run's network. PRETRAIN, FINETUNE and EVALUATE hold further flags for one command.
source tools/jobs.sh

status=0
for job in ${SLURM_ARRAY_TASK_ID:-$(seq 0 14)}; do
  row=$((job % 5 + 1))
  seed=$((job / 5))
  common=("$@" --out "${OUT:-runs/table3}/row$row-seed$seed")
  first="--seed $seed ${flags_of_row[row]} ${NETWORK:-}"  # the later commands inherit these

  # A run that fails does not keep the others from running.
  if ((row <= 2)); then  # these have no stage 1
    run finetune.py "${common[@]}" $first ${FINETUNE:-}
  else
    run pretrain.py "${common[@]}" $first ${PRETRAIN:-} &&
      run finetune.py "${common[@]}" ${FINETUNE:-}
  fi && run evaluate.py "${common[@]}" ${EVALUATE:-} || status=1
done
exit $status
