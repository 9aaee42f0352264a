#!/busybox sh
# The guest's first process: mounts the host's root and goes on there.
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox test ! -L /userland || /busybox mount --bind /userland/usr /host/usr
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
/busybox mount -t tmpfs run /host/run
/busybox mkdir -p /host/dev/shm
/busybox mount -t tmpfs shm /host/dev/shm
/busybox ln -s /proc/self/fd /host/dev/fd
/busybox ln -s /proc/self/fd/0 /host/dev/stdin
/busybox cp /guest.sh /host/run
exec /busybox switch_root /host /bin/sh /run/guest.sh
