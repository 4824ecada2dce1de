#!/usr/bin/env bash
# Prints the path of a Python of the given version, such as 3.14. It looks on the PATH, in pyenv
# and in uv. If there is none, uv or micromamba installs one.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
version=$1
prefix=$repo/.venv-python$version

print_if_matching() {
  "$1" -c 'if True:
    import ensurepip, sys
    assert sys.argv[1] == "%d.%d" % sys.version_info[:2]
    print(sys.executable)' "$version" 2>/dev/null
}

for python in "python$version" python3 "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
  "$prefix/bin/python" "$(uv python find --no-project --system "$version" 2>/dev/null)"; do
  if print_if_matching "$python"; then exit; fi
done

if command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$prefix" -c conda-forge "python=$version" >&2 &&
    print_if_matching "$prefix/bin/python" && exit
fi
if command -v uv >/dev/null; then
  uv python install "$version" >&2 && uv python find --no-project --system "$version" && exit
fi
echo "This needs Python $version, which is not installed. Run 'uv python install $version' or" \
  "'pyenv install $version', or get it from https://www.python.org/downloads, and try again." >&2
exit 1
