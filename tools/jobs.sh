# For the other two scripts here. `run SCRIPT FLAGS` runs Python so that a signal can stop it.
# A shell handles no signal while a command is in the foreground, so it is put in the background.
set -euo pipefail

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
