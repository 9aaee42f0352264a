# Runs in the guest, after the variables and the function `tests` that xtask puts above it.
export PATH="$PATH:/usr/sbin:/sbin" TMPDIR=/dev/shm

# The kernel loads its modules on demand, from where its package was unpacked.
ln -s "$KERNEL" /run/kernel
printf '#!/bin/sh\nexec modprobe -C /dev/null -d /run/kernel "$@"\n' >/run/modprobe
chmod +x /run/modprobe
echo /run/modprobe >/proc/sys/kernel/modprobe
# Nothing asks for these, and a Kubernetes node has them.
/run/modprobe -a br_netfilter nf_conntrack

cd "$WORKSPACE/tests"
status=0
tests
echo $status >"/dev/$STATUS_PORT"
# This waits until the console has been written.
stty onlcr
busybox reboot -f
