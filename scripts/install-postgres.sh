#!/bin/sh
# Makes sure that hubscore can find a PostgreSQL server to start.
set -eu
found() { .venv/bin/python -c 'from hubscore.app.embedded_postgres import find_postgres_binaries; find_postgres_binaries()' 2>/dev/null; }
found || { scripts/apt-install.sh postgresql && found; } || scripts/conda-install.sh .venv/postgres 'postgresql>=15'
