#!/bin/bash
# usage: system-systemd.sh SCRATCH CGROUP PYTHON_PREFIX SITE_PACKAGES
# Becomes the init of a throwaway node: this machine's files, read-only, with an /etc, /opt, /run,
# /tmp, /var and /usr/local/bin of its own, and no unit but those installed there. Run it as root,
# in CGROUP, in new namespaces of every kind but the user's.
set -eu
scratch=$1 cgroup=$2 python=$3 packages=$4
root=$scratch/root

mkdir "$root"
mount -t tmpfs -o mode=755 node "$root"
cd "$root"
mkdir dev etc old opt proc run sys tmp var
for top in usr bin sbin lib lib64; do
  if [ -L "/$top" ]; then
    cp -P "/$top" .
  elif [ -d "/$top" ]; then
    mkdir "$top"
    mount --bind -o ro "/$top" "$top"
  fi
done
mkdir -p ".$python"
mount --bind -o ro "$python" ".$python"
mount -t tmpfs -o mode=755 node usr/local/bin
find /usr/local/bin -name 'python*' -exec cp -a {} usr/local/bin ';'

# Only what the programs need, so that none of the machine's own units or settings apply.
cp -a /etc/{passwd,group,nsswitch.conf,ld.so.cache,os-release} etc
[ ! -d /etc/alternatives ] || cp -a /etc/alternatives etc
mkdir -p etc/systemd/system var/tmp var/log opt/packages opt/units
touch etc/machine-id
chmod 1777 tmp var/tmp
mount --bind -o ro "$packages" opt/packages
mount --bind "$scratch/run" run
for target in sysinit basic multi-user; do
  printf '[Unit]\nDefaultDependencies=no\n' >"opt/units/$target.target"
done

mount -t tmpfs -o mode=755 node dev
for device in null zero random urandom; do cp -a "/dev/$device" dev; done
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount --bind "$cgroup" sys/fs/cgroup

pivot_root . old
umount --lazy /old
exec setpriv --bounding-set=-sys_boot,-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control env -i \
  container=shmd-test SYSTEMD_UNIT_PATH=/etc/systemd/system:/opt/units \
  SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
  /lib/systemd/systemd --system --unit=multi-user.target --log-target=null
