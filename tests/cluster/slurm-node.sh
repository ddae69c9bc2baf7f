#!/bin/bash
# slurm-node.sh FOLDER CGROUP PATH...: a one-node Slurm, as the first process of new namespaces.
# FOLDER has its settings, CGROUP is the freezer that it may use, and every user may reach each PATH.
set -eu
folder=$1 cgroup=$2
shift 2

ip link set lo up
# glibc resolves nothing for Slurm while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
hostname localhost
mount -t tmpfs -o mode=755 none /run
mkdir /run/freezer /run/munge
mount --bind "$cgroup" /run/freezer
mount -t tmpfs none /sys/fs/cgroup
mkdir /sys/fs/cgroup/freezer
mount --bind /run/freezer /sys/fs/cgroup/freezer
# Where `shmd install` puts the command. The epilog gets no PATH from Slurm.
mount -t overlay -o "lowerdir=$folder/bin:/usr/local/bin" none /usr/local/bin

# Python may be under a closed home folder. An overlay opens that in this mount namespace alone.
for path; do
  while path=$(dirname "$path"); [ "$path" != / ]; do
    if [ -n "$(find "$path" -maxdepth 0 ! -perm -o=x)" ]; then
      cover=$(mktemp -d -p /run)
      chmod 755 "$cover"
      mount -t overlay -o "lowerdir=$cover:$path" none "$path"
    fi
  done
done

mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file "$folder/munged.log" \
  --pid-file /run/munge/pid --seed-file /run/munge/seed
slurmctld -D &
slurmd -D -N localhost &
touch "$folder/started"
wait
