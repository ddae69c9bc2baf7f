#!/bin/bash
# usage: user-systemd.sh SCRATCH CGROUP [FOLDER...]
# Becomes a systemd user manager of uid 65534 that sees SCRATCH/run as /run and can read each FOLDER.
# Run it as root, in CGROUP, in new mount and cgroup namespaces.
set -eu
scratch=$1 cgroup=$2
shift 2

# A closed parent, such as root's home, is covered by an open one that has only what we need.
declare -A covered
for folder; do
  exec {handle}<"$folder"
  handles+=("$handle")
done
for folder; do
  parent=
  for part in ${folder//\// }; do
    parent+=/$part
    if [ -e "$parent" ] && [ -z "$(find "$parent" -maxdepth 0 -perm -o=x)" ]; then
      covered[$parent]=1
    fi
  done
done
for parent in "${!covered[@]}"; do
  [ ! -e "$parent" ] || mount -t tmpfs -o mode=755 open "$parent"
done
for folder; do
  if [ ! -e "$folder" ]; then
    mkdir -p "$folder"
    mount --no-canonicalize --bind "/proc/self/fd/${handles[0]}" "$folder"
  fi
  handles=("${handles[@]:1}")
done

mount --bind "$cgroup" /sys/fs/cgroup
mount --bind "$scratch/run" /run
mkdir -p /run/systemd/system
cp /usr/lib/systemd/user/{basic,default,exit,paths,shutdown,sockets,timers}.target /run/units
chown -R 65534:65534 /sys/fs/cgroup /run/user

exec setpriv --reuid=65534 --regid=65534 --clear-groups env -i \
  PATH=/usr/bin:/bin HOME=/run/user XDG_RUNTIME_DIR=/run/user SYSTEMD_UNIT_PATH=/run/units \
  SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
  /lib/systemd/systemd --user --log-target=console
