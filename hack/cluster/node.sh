#!/usr/bin/env bash
# Real nodes (containerd, kubelet, kube-proxy) and cluster DNS in private namespaces. Needs root.
#
#   NETNS=name node.sh net-up WORK_DIR BIN_DIR          a network that has no route out
#   NETNS=name node.sh up WORK_DIR BIN_DIR              NODES (1 to 4, default 2) nodes
#   NETNS=name node.sh load WORK_DIR BIN_DIR IMAGE.tar  import an image archive on every node
#   NETNS=name node.sh down WORK_DIR BIN_DIR            nodes, DNS, cgroups and network
#
# cluster.sh calls these in the right order, and writes WORK_DIR/images.tar for `up`.
# BIN_DIR: kubelet, kube-proxy, kubectl, runc, coredns.
# Debian: containerd containernetworking-plugins busybox-static iptables iproute2.
# Written for cgroup v1 hosts.
set -euo pipefail
usage() { echo "usage: NETNS=name $0 net-up|up|load|down WORK_DIR BIN_DIR [IMAGE.tar]" >&2; exit 2; }
[ $# -ge 3 ] && [ -n "${NETNS:-}" ] || usage
SELF=$(realpath "$0") WORK=$(realpath -m "$2") BIN=$(realpath "$3")
CP=$WORK/control-plane GATEWAY=10.200.0.1 NODES=${NODES:-2}
HUB=(nsenter "--net=/run/netns/$NETNS")

kubectl() { "${HUB[@]}" "$BIN/kubectl" --kubeconfig "$WORK/admin.kubeconfig" --cache-dir "$CP/cache" "$@"; }
# shellcheck source=hack/cluster/processes.sh
. "$(dirname "$SELF")/processes.sh"

net_up() {
  ip netns add "$NETNS"
  mkdir -p "$WORK"; echo "$NETNS" >>"$WORK/netns"
  ip -n "$NETNS" link set lo up
  ip -n "$NETNS" link add hub type bridge
  ip -n "$NETNS" addr add $GATEWAY/24 dev hub
  ip -n "$NETNS" link set hub up
  "${HUB[@]}" sysctl -qw net.ipv4.ip_forward=1 # this namespace only
}

configure() { # index dir
  mkdir -p "$2"/{cni,lib,log}
  cat >"$2/containerd.toml" <<EOT
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper"]
[grpc]
address = "$2/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
restrict_oom_score_adj = true # never ask for a lower score than our own: that needs CAP_SYS_RESOURCE
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$WORK/container-base.json"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$2/cni"
EOT
  cat >"$2/cni/10-pods.conflist" <<EOT
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "10.244.$1.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
EOT
  cat >"$2/kubelet.yaml" <<EOT
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true} # carry on when /proc/sys is read-only (in a user namespace only)
containerRuntimeEndpoint: unix://$2/containerd.sock
authentication: {x509: {clientCAFile: $CP/pki/ca.crt}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: $(cat /proc/self/oom_score_adj)
clusterDNS: [$GATEWAY]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
EOT
  cat >"$2/kube-proxy.yaml" <<EOT
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $CP/proxy.kubeconfig}
mode: iptables
clusterCIDR: 10.244.0.0/16
oomScoreAdj: $(cat /proc/self/oom_score_adj)
iptables: {localhostNodePorts: false}
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s} # the table size is host-wide
EOT
}

# Step 1 of a node: join a child of each cgroup we are already in (so that limits on the caller
# still hold), then enter the namespaces.
enter() { # index dir
  local name=$NETNS-node$1 controller path mount cg
  while IFS=: read -r _ controller path; do
    mount=${controller#name=}; cg=/sys/fs/cgroup/${mount:-unified}${path%/}/$name
    mkdir "$cg"; echo "$cg" >>"$2/cgroups"
    if [ "$controller" = cpuset ]; then
      cat "$cg/../cpuset.cpus" >"$cg/cpuset.cpus"; cat "$cg/../cpuset.mems" >"$cg/cpuset.mems"
    fi
    echo $$ >"$cg/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
  exec unshare --user --net "$SELF" _wait "$WORK" "$BIN" "$1" "$2"
}

# Step 2: wait for `up` to write the ID maps and plug in the network.
wait_for_parent() { # index dir
  await test -e "$2/plugged"
  exec unshare --mount --propagation private --uts --ipc --cgroup --pid --fork --kill-child --mount-proc \
    "$SELF" _init "$WORK" "$BIN" "$1" "$2"
}

# Step 3: PID 1 of the node. When it dies, so does every pod, and all mounts go with it.
init() { # index dir
  [ $$ -eq 1 ] || usage
  hostname "node$1"
  mount -n -t tmpfs tmpfs /run
  mount --bind "$2/lib" /var/lib
  mount --bind "$2/log" /var/log
  mount -t sysfs sysfs /sys; mount -o remount,bind,ro /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  local controller mount
  while IFS=: read -r _ controller _; do
    mount=${controller#name=}; mount=/sys/fs/cgroup/${mount:-unified}; mkdir "$mount"
    case $controller in
      "") mount -t cgroup2 cgroup2 "$mount" ;;
      name=*) mount -t cgroup -o "none,$controller" cgroup "$mount" ;;
      *) mount -t cgroup -o "$controller" cgroup "$mount" ;;
    esac
  done </proc/self/cgroup
  # Host-wide sysctls are read-only; net.* belongs to this network namespace and CNI needs it.
  mount --bind /proc/sys /proc/sys; mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  [ ! -w /proc/sys/vm/overcommit_memory ] || { echo "/proc/sys is still writable" >&2; exit 1; }
  mount --make-rshared / # new peer groups: nothing propagates to the host
  sysctl -qw net.ipv4.ip_forward=1
  containerd --config "$2/containerd.toml" >"$2/containerd.log" 2>&1 &
  await test -S "$2/containerd.sock"
  ctr -a "$2/containerd.sock" -n k8s.io images import "$WORK/images.tar"
  "$BIN/kubelet" --config "$2/kubelet.yaml" --kubeconfig "$CP/node$1.kubeconfig" --node-ip "10.200.0.1$1" >"$2/kubelet.log" 2>&1 &
  "$BIN/kube-proxy" --config "$2/kube-proxy.yaml" >"$2/kube-proxy.log" 2>&1 &
  wait
}

up() {
  cat >"$WORK/Corefile" <<EOT
cluster.local in-addr.arpa ip6.arpa {
  bind $GATEWAY
  errors
  kubernetes {
    kubeconfig $WORK/admin.kubeconfig test
    ttl 1
  }
}
EOT
  setsid "${HUB[@]}" "$BIN/coredns" -conf "$WORK/Corefile" >"$WORK/coredns.log" 2>&1 </dev/null &
  echo $! >"$WORK/coredns.pid"
  local i j dir pid node map
  for i in $(seq "$NODES"); do
    dir=$WORK/node$i
    rm -rf "$dir"; configure "$i" "$dir"
    setsid env -i "PATH=$BIN:/usr/sbin:/usr/bin:/sbin:/bin" "NETNS=$NETNS" \
      "$SELF" _enter "$WORK" "$BIN" "$i" "$dir" >"$dir/init.log" 2>&1 </dev/null &
    pid=$!; echo $pid >"$dir/pid"
    await grep -qa _wait "/proc/$pid/cmdline"
    # OpenShift's IDs begin at a billion. With all IDs, the kubelet would not see a user namespace.
    for map in uid_map gid_map; do
      awk '{print $1, $1, ($3 < 2000000000 ? $3 : 2000000000)}' /proc/self/$map >"/proc/$pid/$map"
    done
    node=(nsenter -t "$pid" -n ip)
    ip -n "$NETNS" link add "node$i" type veth peer name eth0 netns "$pid"
    ip -n "$NETNS" link set "node$i" master hub up
    "${node[@]}" link set lo up; "${node[@]}" link set eth0 up
    "${node[@]}" addr add "10.200.0.1$i/24" dev eth0
    "${node[@]}" route add default via $GATEWAY
    ip -n "$NETNS" route add "10.244.$i.0/24" via "10.200.0.1$i"
    for j in $(seq "$NODES"); do [ "$i" = "$j" ] || "${node[@]}" route add "10.244.$j.0/24" via "10.200.0.1$j"; done
    touch "$dir/plugged"
  done
  for i in $(seq "$NODES"); do await kubectl wait --for=condition=Ready --timeout=5s "node/node$i"; done
}

load() {
  for dir in "$WORK"/node[1-4]; do
    local init; init=$(pgrep -P "$(cat "$dir/pid")")
    nsenter -t "$init" -U -m -p -n ctr -a "$dir/containerd.sock" -n k8s.io images import - <"$1"
  done
}

remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +; }
down() {
  stop "$WORK/coredns.pid"
  for dir in "$WORK"/node[1-4]; do
    stop "$dir/pid"
    [ -f "$dir/cgroups" ] || continue
    while read -r cg; do await remove_cgroup "$cg"; done <"$dir/cgroups"
    rm -rf "$dir/cgroups" "$dir/lib" # logs stay
  done
  [ -f "$WORK/netns" ] || return 0
  while read -r ns; do [ ! -e "/run/netns/$ns" ] || ip netns delete "$ns"; done <"$WORK/netns"
  rm "$WORK/netns"
}

case $1 in
  net-up) net_up ;; up) up ;; load) load "$4" ;; down) down ;;
  _enter) enter "$4" "$5" ;; _wait) wait_for_parent "$4" "$5" ;; _init) init "$4" "$5" ;;
  *) usage ;;
esac
