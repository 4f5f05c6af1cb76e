# What the other scripts here share.
set -euo pipefail

# The rows of the paper's Table 3.
flags_of_row=(
  [1]="--from-scratch --no-descriptions"
  [2]="--from-scratch --no-mapper"
  [3]="--align none"
  [4]="--no-mapper"
  [5]=""
)

# `run SCRIPT FLAGS` runs Python so that a signal can stop it. A shell handles no signal while a
# command is in the foreground, so the command is put in the background.
run() {
  python "$@" &
  wait $!
}

save_and_stop() {
  kill $(jobs -p) 2>/dev/null || true
  wait
}

# Slurm sends USR1 three minutes before the time limit. The requeued job resumes.
trap 'save_and_stop; scontrol requeue "$SLURM_JOB_ID"; exit 1' USR1
trap 'save_and_stop; exit 1' INT TERM
