# shellcheck shell=bash
# Sourced by the checks in this folder.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ascend-llm-ci

step() { printf '\n== %s (%s s)\n' "$1" "$SECONDS"; }

# Installs those Debian packages, unless all are there.
install_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Runs `pip install` in the checks' own virtual environment, and puts that on PATH.
install_python() {
  [ -x "$cache/venv/bin/pip" ] || python3 -m venv "$cache/venv"
  "$cache/venv/bin/pip" install -q "$@"
  export PATH=$cache/venv/bin:$PATH
}
