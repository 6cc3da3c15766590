# >>> shared/evaluate.yaml.j2
# Predict a labelled manifest with a trained braf bundle, and write its metrics beside the results.
#
#   python -m monai.bundle run evaluate --config_file runs/braf/configs/evaluate.yaml \
#       --manifest labelled.csv --output_dir results
#
# This file is laid over the trained bundle's inference.yaml, whose keys are options here too.

manifest: null
output_dir: null
bundle_root: null       # the trained bundle; by default this file's
independent: false      # true declares that patients with the names of the model's own are other people

# --- The workflow.

metrics: {_target_: monai_apps.steps.Metrics, evaluator: "@evaluator", independent: "@independent"}
evaluate: [{_target_: monai_apps.steps.start, run: metrics, config: evaluate.yaml}]
run: "%evaluate"
# <<<
