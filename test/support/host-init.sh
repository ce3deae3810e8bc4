# Process 1 of a Host (see host.ts). It shares this machine's files, except those mounted over below.
set -euo pipefail
[[ $$ == 1 ]]
dir=$1

umount -Rl /sys
mount -t sysfs sysfs /sys
mount -t proc proc /proc
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r at type options; do
  mkdir -p "$at"
  mount -t "$type" -o "$options" cgroup "$at"
done <<<"$CGROUPS"
if [[ -f /sys/fs/cgroup/cgroup.procs ]]; then
  mkdir /sys/fs/cgroup/init
  echo 1 >/sys/fs/cgroup/init/cgroup.procs
fi

mkdir -p "$dir"/{lib,log,etc/upper,etc/work}
mount -t tmpfs tmpfs /run
mount --bind "$dir/lib" /var/lib
mount --bind "$dir/log" /var/log
mount -t overlay -o "lowerdir=/etc,upperdir=$dir/etc/upper,workdir=$dir/etc/work" overlay /etc
if [[ ! -e $dir/etc/upper/machine-id ]]; then
  rm -rf /etc/{machine-id,resolv.conf,hosts,limpet}
  tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
  echo "nameserver 127.0.0.1" >/etc/resolv.conf
  printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
fi

# The kubelet writes these machine-wide settings, so here they are plain files. A reboot gets a new boot id likewise.
for name in kernel/{panic,panic_on_oops,keys/root_max{keys,bytes},random/boot_id} vm/{overcommit_memory,panic_on_oom}; do
  cat "/proc/sys/${name/boot_id/uuid}" >"/run/${name//\//.}"
  mount --bind "/run/${name//\//.}" "/proc/sys/$name"
done

# The kernel lets a user namespace mount /proc only where one is mounted with nothing covered.
mkdir /run/whole-proc
mount -t proc proc /run/whole-proc

mount --make-rshared /
hostname "$NAME"
ip link set lo up
mkdir /run/containerd
ln -s "$dir/runtime/containerd.sock" /run/containerd/
touch "$dir/booted"

# Waiting reaps orphans.
while :; do sleep infinity & wait; done
