#!/usr/bin/env bash
# Starts a rank for each GPU of a container of YARN's distributed shell. The ranks of all the
# application's containers form one clique, which has the application's name.
# Usage: ranks.sh CONTAINERS GPUS_EACH COMMAND...
set -euo pipefail
containers=$1 gpus=$2

# An id reads container_[eEPOCH_]CLUSTER_APPLICATION_ATTEMPT_NUMBER.
attempt=${CONTAINER_ID%_*}
export TIGHTKNIT_CLIQUE=application_${attempt#container_}
export WORLD_SIZE=$((containers * gpus))

# A container sees only its own GPUs, with or without Docker, so CUDA numbers them from 0.
ranks=()
for ((local = 0; local < gpus; local++)); do
    LOCAL_RANK=$local RANK=$(((YARN_SHELL_ID - 1) * gpus + local)) "${@:3}" &
    ranks+=($!)
done
for rank in "${ranks[@]}"; do wait "$rank"; done
