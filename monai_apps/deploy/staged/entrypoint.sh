#!/bin/sh
# The packager's own entrypoint exits with 0 when the app fails. This one keeps its tools, and passes the status on.
# The uid may have no account in the image, and so no name and no home.
export USER="${USER:-melapath}"
[ -w "${HOME:-/}" ] || HOME="$(mktemp -d)"
export HOME
case "${1:-}" in
    show | env | extract | help) exec /var/holoscan/tools "$@" ;;
    *) exec python3 "$(dirname "$0")" "$@" ;;
esac
