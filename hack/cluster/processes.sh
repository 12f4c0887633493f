# shellcheck shell=bash
# Waiting for and ending the cluster's processes. The caller sets WORK.

await() {
  local end=$((SECONDS + 90))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "timed out: $* (logs in $WORK)" >&2; exit 1; }
    sleep 0.3
  done
}

# A process ID may have been reused since it was written down. Ours all name WORK.
ours() { grep -qaF "$WORK/" "/proc/$1/cmdline" 2>/dev/null; }

stop() { # pid file
  [ -f "$1" ] || return 0
  local pid; pid=$(cat "$1")
  if ours "$pid"; then kill -KILL "$pid"; fi # the state is thrown away, so no need to drain
  while ours "$pid"; do sleep 0.1; done
  rm "$1"
}
