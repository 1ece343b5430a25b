#!/bin/bash
# A job that goes back into the queue until its run is finished:
#   sbatch examples/requeue.sbatch runs/big --config my_run.yaml
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
work_dir=$1
shift
if [[ " $* " =~ \ --resume[\ =]([^-\ ][^\ ]*) && ! ${BASH_REMATCH[1],,} =~ ^(true|yes|on|1|false|no|off|0)$ ]]; then
    echo "Leave --resume out: a requeued job keeps its arguments, and would go back to that checkpoint each time." >&2
    exit 2
fi

# A field of status.json, or 0 before the first launch.
status() {
    python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))[sys.argv[2]])' "$work_dir/status.json" "$1" 2> /dev/null || echo 0
}
step_before=$(status step)

# Without the lines for cores and memory, a cluster may give all eight ranks one core.
# time_limit stops the run, with a checkpoint, ten minutes before SLURM would. A pre-empted job is requeued by SLURM
# itself. With --max_restarts, the launcher starts all ranks again when one dies, and they resume
# within the same time limit.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "${SLURM_GPUS_ON_NODE:-1}" --max_restarts 3 \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" \
    --rdzv_endpoint "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):${PORT:-29500}" \
    -m surestep --work_dir "$work_dir" --time_limit 3h50m --save_minutes 20 "$@"

# Only a job that got further and then ran out of time goes on. One that trained nothing would come back for ever.
if [[ $(status reason) =~ ^(time_limit|SIGUSR1|SIGTERM)$ ]] && (($(status step) > step_before)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
