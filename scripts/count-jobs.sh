#!/usr/bin/env bash
# Prints how many compilers to run at once: one for each core, as far as memory allows.
set -euo pipefail

kib_per_job=$((1536 * 1024))
available_kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)

# A container's limit does not show in /proc/meminfo.
for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
  limit=$(cat "$file" 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < available_kib)); then
    available_kib=$((limit / 1024))
  fi
done

cores=$(env -u OMP_NUM_THREADS nproc)
jobs=$((available_kib / kib_per_job))
echo $((jobs > cores ? cores : jobs < 1 ? 1 : jobs))
