#!/bin/sh
# Runs before the device plugin on a node of the GPU Operator, and prints the flags by which the plugin passes GPUs.
#
# In CDI mode the Operator leaves the specification of single GPUs to its own device plugin, which ours replaces. So
# this has the Operator's nvidia-ctk write one. It runs in the host's root, where every path is the one that the
# container runtime will see.
#
# HOST is where that root is mounted. TOOLKIT_DIR, IMEX_CHANNELS and DEVICE_NODES come from the chart's values.
set -eu
validations=$HOST/run/nvidia/validations
specifications=/run/cdi
vendor=tightknit.internal

wait_for_toolkit() {
    seconds=0
    until [ -e "$validations/toolkit-ready" ]; do
        if [ $seconds -ge 600 ]; then
            echo "The GPU Operator has not validated this node's toolkit in 10 minutes." \
                "Read its validator's log, or set node.gpuOperator=false if it does not manage the GPU nodes." >&2
            exit 1
        fi
        sleep 1
        seconds=$((seconds + 1))
    done
}

# Prints one of the roots that the Operator's validator found. Operator 24.3 and older name none.
root_named() {
    root=$(sed -n "s/^$1=//p" "$validations/driver-ready" 2>/dev/null || true)
    echo "${root:-/}"
}

# Prints those of the wanted channels that this node has, comma-separated. A cluster may have nodes without IMEX.
existing_channels() {
    found=
    for channel in $IMEX_CHANNELS; do
        if [ -e "$HOST$dev_root/dev/nvidia-caps-imex-channels/channel$channel" ]; then
            found=${found:+$found,}$channel
        else
            echo "This node has no IMEX channel $channel, so its containers go without." >&2
        fi
    done
    echo "$found"
}

# Writes the specification of the class $1. The rest are more flags. nvidia-ctk itself is a wrapper that needs a shell.
generate() {
    class=$1
    shift
    chroot "$HOST" "$TOOLKIT_DIR/nvidia-ctk.real" cdi generate --vendor=$vendor --class="$class" \
        --driver-root="$driver_root" --dev-root="$dev_root" --nvidia-cdi-hook-path="$TOOLKIT_DIR/nvidia-cdi-hook" \
        --output="$specifications/$vendor-$class.yaml" "$@" >&2
}

wait_for_toolkit
driver_root=$(root_named NVIDIA_DRIVER_ROOT)
dev_root=$(root_named NVIDIA_DEV_ROOT)
channels=$(existing_channels)
[ -z "$channels" ] || echo "--imex-channels=$channels"

# The Operator's toolkit writes this specification only in CDI mode.
if ! grep -qs management.nvidia.com/gpu "$HOST$specifications"/*; then
    [ "$DEVICE_NODES" = false ] || echo "--device-nodes --dev-root=$dev_root"
    exit
fi
generate gpu --mode=nvml --device-name-strategy=uuid
[ -z "$channels" ] || generate imex-channel --mode=imex
# A CDI device brings its device nodes, so --device-nodes would add nothing.
echo "--cdi=$vendor/gpu"
