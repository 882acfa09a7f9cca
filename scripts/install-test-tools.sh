#!/bin/sh
# Programs that some tests drive. Without one, its tests are skipped, except in CI.
have() { command -v "$1" >/dev/null; }
have curl || scripts/apt-install.sh curl
have git || scripts/apt-install.sh git
have chromium || have chromium-browser || have google-chrome || scripts/apt-install.sh chromium ||
    .venv/bin/playwright install chromium
have pgbouncer || [ -x /usr/sbin/pgbouncer ] || scripts/apt-install.sh pgbouncer
[ -x .venv/tools/bin/Rscript ] || scripts/conda-install.sh .venv/tools actionlint docker-compose r-base r-jsonlite
exit 0
