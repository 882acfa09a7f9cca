#!/bin/sh
# Installs system packages as root, and fails quietly for anyone else: set-up never calls sudo.
[ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 1
echo "Installing $* with apt-get"
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq && apt-get install -qq --no-install-recommends "$@" >/dev/null
