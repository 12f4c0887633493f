#!/usr/bin/env bash
# A real Kubernetes cluster for tests: a control plane and, with root, two nodes.
#
#   cluster.sh up WORK_DIR               writes WORK_DIR/admin.kubeconfig
#   cluster.sh expose WORK_DIR PORT      pods reach the host's 127.0.0.1:PORT as 10.200.0.1:PORT
#   cluster.sh load WORK_DIR IMAGE.tar   import an image on every node
#   cluster.sh down WORK_DIR
#
# Where nodes cannot start, `up` starts the control plane alone and says why in WORK_DIR/no-nodes.
#   API_PORT (16443)  the API server's port on loopback; etcd takes the next two
#   STAND_INS (1)     Shunter's image names run this checkout; 0 leaves them to `load`
#   NODES (2)         0 for none
#   TOOLS (.tools)    the prefix that has the programs, such as another version's
set -euo pipefail
[ $# -ge 2 ] || { sed -n '2,13s/^# \?//p' "$0" >&2; exit 2; }
HERE=$(dirname "$(realpath "$0")") WORK=$(realpath -m "$2")
ROOT=$(realpath "$HERE/../..") GATEWAY=10.200.0.1 VOLUMES=48
BIN=${TOOLS:-$ROOT/.tools}/bin NETWORK=shunter-$(echo "$WORK" | cksum | cut -d' ' -f1)
export API_PORT=${API_PORT:-16443} PATH=$BIN:$PATH:/usr/sbin:/sbin
# shellcheck source=hack/cluster/processes.sh
. "$HERE/processes.sh"

node() { NETNS=$NETWORK "$HERE/node.sh" "$1" "$WORK" "$BIN" "${@:2}"; }
control_plane() { "$HERE/control-plane.sh" "$1" "$WORK" "$BIN"; }
kubectl() { "$BIN/kubectl" --kubeconfig "$WORK/admin.kubeconfig" --cache-dir "$WORK/cache" "$@"; }

why_no_nodes() {
  [ "${NODES:-2}" != 0 ] || { echo "NODES is 0"; return; }
  [ "$(id -u)" = 0 ] || { echo "nodes need root"; return; }
  for program in containerd ctr busybox iptables ip socat /usr/lib/cni/ptp; do
    command -v $program >/dev/null || {
      echo "$program is missing: apt-get install $(xargs <"$HERE/debian-packages.txt")"; return
    }
  done
  [ -d /sys/fs/cgroup/memory ] || { echo "nodes need a host with cgroup v1"; return; }
  unshare --user --net true 2>/dev/null || echo "nodes need user and network namespaces"
}

# A relay through a socket file joins the two networks without a route, so the host's stay as they are.
relay() { # name listen-netns listen-address port target-netns
  local socket=$WORK/$1.sock
  setsid nsenter "--net=$5" socat "UNIX-LISTEN:$socket,fork,unlink-early,backlog=128" \
    "TCP:127.0.0.1:$4,nodelay" >>"$WORK/relay.log" 2>&1 </dev/null &
  echo $! >"$WORK/relay-$1-out.pid"
  setsid nsenter "--net=$2" socat "TCP-LISTEN:$4,bind=$3,fork,reuseaddr,nodelay,backlog=128" \
    "UNIX-CONNECT:$socket" >>"$WORK/relay.log" 2>&1 </dev/null &
  echo $! >"$WORK/relay-$1-in.pid"
}

volume() { # name access-modes kind owner [more of the spec]
  install -d -m 755 -o "${4%:*}" -g "${4#*:}" "$WORK/volumes/$1"
  cat <<EOT
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: $1}
spec:
  storageClassName: folders
  capacity: {storage: 1Ti}
  accessModes: [$2]
  $3: {path: "$WORK/volumes/$1"}
  ${5:-}
EOT
}

# There is no provisioner, so a default class hands out directories. All nodes see the same ones.
# A ReadWriteOnce one is like a new disk: root's, until the kubelet applies fsGroup. A ReadWriteMany
# one is like FSx: fsGroup does not apply to a hostPath, and an admin has given its top to user 1000.
storage() {
  local root=0:0 user=1000:1000 any_node='{key: kubernetes.io/hostname, operator: NotIn, values: [none]}'
  [ "$(id -u)" = 0 ] || { root=$(id -u):$(id -g); user=$root; } # there are no nodes then
  cat <<EOT
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: folders, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
EOT
  for i in $(seq $VOLUMES); do
    volume "disk-$i" ReadWriteOnce local "$root" \
      "nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [$any_node]}]}}"
    volume "shared-$i" "ReadWriteOnce, ReadWriteMany" hostPath "$user"
  done
}

up() {
  [ -x "$BIN/kube-apiserver" ] || { echo "the cluster's programs are missing: make tools" >&2; exit 1; }
  down; rm -rf "$WORK/volumes"; mkdir -p "$WORK"
  why_no_nodes >"$WORK/no-nodes"
  if [ -s "$WORK/no-nodes" ]; then
    NETNS='' control_plane up
    echo "Control plane only: $(cat "$WORK/no-nodes")"
  else
    rm "$WORK/no-nodes"
    (cd "$ROOT" && .venv/bin/python -m hack.cluster.stand_in_images "$WORK" "${STAND_INS:-1}")
    node net-up
    NETNS=$NETWORK control_plane up
    relay api /proc/$$/ns/net 127.0.0.1 "$API_PORT" "/run/netns/$NETWORK"
    node up
  fi
  await kubectl get --raw /readyz
  storage | kubectl create -f - >/dev/null
  echo "export KUBECONFIG=$WORK/admin.kubeconfig PATH=$BIN:\$PATH"
}

down() {
  [ -d "$WORK" ] || return 0
  for file in "$WORK"/relay-*.pid; do stop "$file"; done
  control_plane down
  node down
}

case $1 in
  up) trap '[ $? = 0 ] || down' EXIT; up ;;
  expose) relay "port$3" "/run/netns/$NETWORK" $GATEWAY "$3" /proc/$$/ns/net; sleep 0.2 ;;
  load) node load "$3" ;;
  down) down ;;
  *) echo "unknown command $1" >&2; exit 2 ;;
esac
