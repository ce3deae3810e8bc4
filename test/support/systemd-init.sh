# Builds the root of a SystemdBox (see systemd-box.ts), and then becomes its systemd.
set -euo pipefail
[[ $$ == 1 ]]
dir=$1

mkdir -p "$dir"/{root,runtime,usr/upper,usr/work}
mount --bind "$dir/root" "$dir/root"
cd "$dir/root"
if [[ ! -e etc/passwd ]]; then
  mkdir -p usr etc/systemd/system proc sys dev run root old var/{lib/dpkg/{info,updates},log/journal} ".$dir/runtime"
  mkdir -p -m 1777 tmp var/tmp
  chmod 1777 tmp
  ln -s usr/{bin,sbin,lib,lib64} .
  ln -s ../run var/run
  cp -a /etc/{alternatives,ld.so.cache} etc/
  cp /etc/os-release etc/
  grep -E '^(root|nobody):' /etc/passwd >etc/passwd
  grep -E '^(root|nogroup):' /etc/group >etc/group
  tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
  echo "127.0.0.1 localhost" >etc/hosts
  echo "nameserver 127.0.0.1" >etc/resolv.conf
fi

mount -t overlay -o "lowerdir=/usr,upperdir=$dir/usr/upper,workdir=$dir/usr/work" overlay usr
# The distribution's units would load modules, set sysctls and the like.
mount --bind "$dir/units" usr/lib/systemd/system
mount --bind "$dir/runtime" ".$dir/runtime"

mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount --bind /proc/sys/net proc/sys/net
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
while read -r at type options; do
  mkdir -p ".$at"
  mount -t "$type" -o "$options" cgroup ".$at"
done <<<"$CGROUPS"

mount -t tmpfs -o mode=755 tmpfs run
mkdir run/containerd
ln -s "$dir/runtime/containerd.sock" run/containerd/
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty} dev/
ln -s pts/ptmx dev/ptmx
touch dev/console "$dir/console"
mount --bind "$dir/console" dev/console

hostname "$NAME"
pivot_root . old
mount --make-rshared /
mount --make-rprivate /old
touch "/old$dir/booted"
umount -l /old
exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog,-audit_control,-bpf \
  env -i container=other SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
  /lib/systemd/systemd --unit=multi-user.target --log-target=journal
