# shellcheck shell=bash
# Sourced by the checks in this folder.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ascend-llm-ci
mkdir -p "$cache"

step() { printf '\n== %s (%s s)\n' "$1" "$SECONDS"; }

# Installs those Debian packages, unless all are there. apt fails if another is running, so callers take turns.
install_packages() (
  flock 9
  dpkg -s "$@" >/dev/null 2>&1 && return
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
) 9>"$cache/apt.lock"

# install_python NAME ARGUMENT... runs `pip install` in the virtual environment $cache/NAME, and puts that on PATH.
# Compiling all of torch and transformers ahead takes minutes, and little of either is imported.
install_python() {
  local venv=$cache/$1
  [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
  "$venv/bin/pip" install -q --no-compile --disable-pip-version-check "${@:2}"
  export PATH=$venv/bin:$PATH
}
