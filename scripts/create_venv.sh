#!/usr/bin/env bash
# Usage: create_venv.sh VERSION DIRECTORY [PYTHON]
# Makes DIRECTORY a virtual environment of that Python version, or of the interpreter PYTHON.
set -euo pipefail
version=$1 directory=$2 python=${3:-}

get_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }

if [ -n "$python" ]; then version=$(get_version "$python"); fi
actual=$(get_version "$directory/bin/python" 2>/dev/null) || actual=none
if [ "$actual" = "$version" ]; then exit; fi

# Only the Makefile's default environments are replaced. Any other belongs to the user.
if [[ -e $directory/pyvenv.cfg && $directory == .venv* ]]; then
  clear=--clear
  echo "Replacing $directory (Python $actual) with an environment of Python $version."
elif [ -n "$(ls -A "$directory" 2>/dev/null)" ]; then
  echo "$directory is not a virtual environment of Python $version. Pass another VENV." >&2
  exit 1
fi
python=${python:-$("$(dirname "$0")/find_python.sh" "$version")}
"$python" -m venv ${clear:-} "$directory"
