#!/bin/sh
# usage: bootstrap.sh ARGS...
# Runs the pinned Bun with ARGS, after installing it and the locked dependencies if they are missing.
# It needs only npm or some version of Bun, so it is the one build script that is not TypeScript.
set -eu
cd "$(dirname "$0")/.."

# npm runs the prepare script to pack limpet or to install it from git. `bun install` runs it too, and wants no build.
if [ "${1:-}" = --prepare ]; then
  [ -z "${LIMPET_INSTALLING:-}" ] || exit 0
  case ${npm_config_user_agent:-} in bun/*) exit 0 ;; esac
  shift
  # For `npm install -g GIT-URL`, npm wrongly links its temporary clone into the global folder while preparing it,
  # and would then unpack the package through that link, over the files it is still reading.
  link=${npm_config_global_prefix:-}/lib/node_modules/limpet
  if [ -n "${_PACOTE_NO_PREPARE_:-}" ] && [ -L "$link" ] && [ "$link" -ef . ]; then rm "$link" && mkdir "$link"; fi
fi

version=$(sed -n 's/^ *"bun": "\([0-9][^"]*\)".*/\1/p' package.json)
home=${LIMPET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/limpet}/bun-$version

is_pinned() { [ "$("$1" --version 2>/dev/null)" = "$version" ]; }

install_bun() {
  echo "Installing Bun $version" >&2
  mkdir -p "$(dirname "$home")"
  stage=$(mktemp -d "$home.XXXXXX")
  trap 'rm -rf "$stage"' EXIT
  echo "{\"dependencies\": {\"bun\": \"$version\"}, \"trustedDependencies\": [\"bun\"], \"allowScripts\": {\"bun\": true}}" >"$stage/package.json"
  if command -v npm >/dev/null; then
    # The explicit settings undo those inherited from an enclosing `npm install -g` or `npm pack --dry-run`.
    npm install --prefix "$stage" --global=false --dry-run=false --include=optional --no-package-lock --no-audit --no-fund >&2
  else
    (cd "$stage" && bun install >&2)
  fi
  is_pinned "$stage/node_modules/.bin/bun" || { echo "Bun $version does not run here: limpet needs 64-bit Linux." >&2; exit 1; }
  # Another run may have got there first.
  is_pinned "$home/node_modules/.bin/bun" || { rm -rf "$home"; mv "$stage" "$home"; }
  rm -rf "$stage"
}

bun=
for candidate in "$PWD/node_modules/.bin/bun" "$(command -v bun || true)" "$home/node_modules/.bin/bun"; do
  if is_pinned "$candidate"; then bun=$candidate; break; fi
done
[ -n "$bun" ] || { install_bun; bun=$home/node_modules/.bin/bun; }
PATH=$(dirname "$bun"):$PATH

wanted=$(cat package.json bun.lock | cksum)
if [ "$(cat node_modules/.installed 2>/dev/null)" != "$wanted" ]; then
  LIMPET_INSTALLING=1 "$bun" install --frozen-lockfile >&2
  echo "$wanted" >node_modules/.installed
fi

# Bun's fetch would send even loopback requests to a configured proxy.
NO_PROXY=127.0.0.1,localhost,::1,${NO_PROXY:-${no_proxy:-}}
export NO_PROXY no_proxy="$NO_PROXY"
exec "$bun" "$@"
