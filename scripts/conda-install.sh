#!/bin/sh
# conda-install.sh FOLDER PACKAGE...: installs from conda-forge, with no need for root or for conda itself.
set -eu
folder="$PWD/$1"
shift
echo "Installing $* from conda-forge"
if command -v micromamba >/dev/null; then
    exec micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
fi
.venv/bin/pip install --quiet py-rattler
.venv/bin/python - "$folder" "$@" <<'PYTHON'
import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(folder, *packages):
    await install(await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect()), folder)


asyncio.run(main(*sys.argv[1:]))
PYTHON
