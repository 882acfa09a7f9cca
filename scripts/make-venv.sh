#!/bin/sh
# Makes .venv with the given Python.
set -eu
"$1" -c 'import sys; sys.exit(sys.version_info < (3, 15) and "hubscore needs Python 3.15 or later: pass PYTHON=")'
# Debian and Ubuntu ship Python without the part that puts pip in a virtual environment.
"$1" -c 'import ensurepip' 2>/dev/null || "$(dirname "$0")/apt-install.sh" python3-venv || {
    echo "Install the package python3-venv, then run make again." >&2
    exit 1
}
"$1" -m venv .venv
