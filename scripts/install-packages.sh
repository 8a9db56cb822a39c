#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages of one group that are missing.
# Usage: install-packages.sh GROUP [--no-sudo]. HADAL_NO_INSTALL=1 turns it off.
set -euo pipefail

case "${1:-}" in
  build)
    packages=(ca-certificates ccache cmake g++ ninja-build pkg-config python3 python3-venv
      libboost-dev libcli11-dev libcurl4-openssl-dev libedit-dev libfmt-dev libgmock-dev libgtest-dev
      libhwy-dev libnuma-dev libpcre2-dev libspdlog-dev libssl-dev libucx-dev liburing-dev libutf8proc-dev
      libexif-dev libgif-dev libpng-dev libturbojpeg0-dev libwebp-dev
      libyaml-cpp-dev nlohmann-json3-dev libjs-katex libjs-marked node-dompurify node-prismjs) ;;
  tools) packages=(clang-format-19 clang-tidy-22 python3-venv) ;;
  package) packages=(dpkg-dev file) ;;
  browser) packages=(chromium fonts-dejavu-core python3-venv) ;;
  hip) packages=(clang-19 clang-tools-19 libamdhip64-dev lld-19) ;;
  emulation) packages=(clang-19 libboost-context-dev) ;;
  coders | router) packages=(python3-venv) ;;
  wheel) packages=(python3-dev python3-venv) ;;
  oracles) packages=(hey python3-venv) ;;
  sanitizers) packages=(clang-19 libclang-rt-19-dev llvm-19) ;;
  *) echo "usage: $0 GROUP" >&2; exit 2 ;;
esac

[[ -z "${HADAL_NO_INSTALL:-}" ]] || exit 0
if ! command -v apt-get >/dev/null; then
  echo "This system has no apt-get. It needs its own equivalents of: ${packages[*]}" >&2
  exit 0
fi

is_installed() {
  [[ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null)" =~ (^|$'\n')installed ]]
}

missing=()
for package in "${packages[@]}"; do
  # The variants of libcurl conflict, and any of them will do.
  [[ $package == libcurl4-openssl-dev ]] && is_installed libcurl4-gnutls-dev && continue
  is_installed "$package" || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 -o Acquire::Retries=3)
if ((EUID != 0)); then
  if [[ ${2:-} == --no-sudo ]] || ! command -v sudo >/dev/null; then
    echo "Packages are missing. As root, run:" >&2
    echo "  apt-get update && apt-get install ${missing[*]}" >&2
    exit 1
  fi
  apt=(sudo "${apt[@]}")
fi

echo "Installing ${missing[*]}"
# One unreachable third-party source fails the update, though the lists that matter are fresh.
"${apt[@]}" update || true
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null || {
  echo "apt-get could not install ${missing[*]}. Check the network, or install them in" >&2
  echo "another way and set HADAL_NO_INSTALL=1." >&2
  exit 1
}
