# Find and measure nuclei with a trained nuclei bundle. This writes the same files as `melapath nuclei`.
#
#   python -m monai.bundle run inference --config_file runs/nuclei/configs/inference.yaml \
#       --manifest slides.csv --output_dir nuclei

manifest: null          # a manifest or one slide
dataset_dir: null       # with no manifest, a folder of slides
output_dir: null
mpp: null               # µm per pixel, for slides with no usable scale
tumor_label: null       # the name of the outlines that are tumour, if it is not "tumor"
bundle_root: null       # the trained bundle; by default this file's

# --- The workflow. `melapath nuclei`, `explain` and fused models run this same `slide_model`.

device: {_target_: monai_apps.steps.default_device}
bundle: {_target_: monai_apps.steps.open_bundle, root: "@bundle_root"}
inference: [{_target_: monai_apps.steps.start, run: evaluator}]
run: "%inference"

dataset:
  _target_: monai_apps.steps.SlideDataset
  manifest: "@manifest"
  dataset_dir: "@dataset_dir"
  mpp: "@mpp"
  tumor_label: "@tumor_label"
  skip: "@output_dir"
evaluator: {_target_: monai_apps.steps.NucleiEvaluator, model: "@slide_model", dataset: "@dataset", output_dir: "@output_dir"}

# Each tile, with a margin, goes through these; a watershed then divides the three maps into nuclei.
slide_model:
  _target_: monai_apps.steps.NucleusFinder
  bundle: "@bundle"
  preprocessing: "@preprocessing"
  network: "@network"
  inferer: "@inferer"
  device: "@device"
network: $@bundle.load(@network_def, 'model')

# --- As trained. In a trained bundle, what follows is what its training used.

network_def:
  _target_: DynUNet
  spatial_dims: 2
  in_channels: 3
  out_channels: 3
  filters:
  - 16
  - 32
  - 48
  - 64
  kernel_size:
  - 3
  - 3
  - 3
  - 3
  strides:
  - 1
  - 2
  - 2
  - 2
  upsample_kernel_size:
  - 2
  - 2
  - 2
  norm_name: batch
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
inferer:
  _target_: monai_apps.steps.PaddedInferer
