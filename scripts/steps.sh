# shellcheck shell=bash
# What the test scripts share. They read it in the root of the source tree.

export NCCL_SOCKET_IFNAME=lo
# All builds of a run then compile each kernel once.
export CONVOKE_KERNEL_CACHE=${CONVOKE_KERNEL_CACHE:-$PWD/target/kernels}
export CONVOKE_TEST_PYTHON=${CONVOKE_TEST_PYTHON:-$PWD/target/tools/python/bin/python}
export CONVOKE_TEST_PYTHON_NEWEST=${CONVOKE_TEST_PYTHON_NEWEST:-$PWD/target/tools/python-newest/bin/python}
export CONVOKE_TEST_START=${CONVOKE_TEST_START:-$EPOCHSECONDS}

# Runs a command, under a heading with the time since the outermost script began.
step() {
  printf '\n==> [%d s] %s\n' $((EPOCHSECONDS - CONVOKE_TEST_START)) "$*"
  "$@"
}

# Starts a command on the CPU time that the following steps leave. A script has one of these, and ends it if it fails.
start_aside() {
  aside_log=$(mktemp)
  # Job control gives it a process group of its own.
  set -m
  nice -n 19 "$@" </dev/null >"$aside_log" 2>&1 &
  aside=$!
  set +m
  trap '[[ -z $aside ]] || kill -- "-$aside" 2>/dev/null; rm "$aside_log"' EXIT
}

# Waits for that command, prints its output, and fails if it has.
finish_aside() {
  local status=0
  wait "$aside" || status=$?
  aside=
  cat "$aside_log"
  return "$status"
}
