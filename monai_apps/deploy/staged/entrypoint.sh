#!/bin/sh
# The packager's own entrypoint exits with 0 when the app fails. This one keeps its tools, and passes the status on.
case "${1:-}" in
    show | env | extract | help) exec /var/holoscan/tools "$@" ;;
    *) exec python3 "$(dirname "$0")" "$@" ;;
esac
