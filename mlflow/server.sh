#!/usr/bin/env bash
# A shared MLflow server on PostgreSQL. Usage: mlflow/server.sh SETTINGS_FILE (see server.env.example)
set -euo pipefail

set -a
MLFLOW_HOST=127.0.0.1
MLFLOW_PORT=5000
MLFLOW_WORKERS=2
MLFLOW_DISABLE_TELEMETRY=true
# Job execution serves none of melapath's features, and takes 2 GB.
MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
# shellcheck source=/dev/null
source "${1:?give a settings file, such as a copy of server.env.example}"
set +a

: "${MLFLOW_BACKEND_STORE_URI:?set it in $1}" "${MLFLOW_ARTIFACTS_DESTINATION:?set it in $1}"
exec mlflow server --serve-artifacts
