# Predict with a trained bap1 bundle. This writes the same files as `melapath predict`.
#
#   python -m monai.bundle run inference --config_file runs/bap1/configs/inference.yaml \
#       --manifest new_slides.csv --output_dir results

manifest: null          # a manifest or one slide
dataset_dir: null       # with no manifest, a folder of slides
output_dir: null
mpp: null               # µm per pixel, for slides with no usable scale
tumor_label: null       # the name of the outlines that are tumour, if it is not "tumor"
bundle_root: {_target_: monai_apps.inference.workflow.bundle_root}  # the trained bundle; by default this file's

# --- The workflow. Training writes its own network and preprocessing into the trained bundle's copy of this file.

device: {_target_: monai_apps.inference.ranks.default_device}

inference:
- {_target_: monai_apps.inference.workflow.check_command_line, model: bap1, recipe: inference.yaml, required: [output_dir]}
- {_target_: monai_apps.inference.workflow.adopt_trained_network, bundle_root: "@bundle_root", model: bap1}
- $@evaluator.run()
run: "%inference"

backbone: resnet18.tv_in1k
crop: 0.875
network_def:
  _target_: monai_apps.networks.TileClassifier
  backbone: "@backbone"
head_def:
  _target_: monai_apps.networks.RegionUNet
  in_channels: $@network_def.num_features
  channels: [32, 64, 128]
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - {_target_: monai_apps.transforms.CenterCrop, share: "@crop"}
inferer: {_target_: SimpleInferer}
slide_model:
  _target_: monai_apps.inference.model.SlideModel
  bundle_root: "@bundle_root"
  network: "@network_def"
  head: "@head_def"
  preprocessing: "@preprocessing"
  inferer: "@inferer"
  device: "@device"
dataset:
  _target_: monai_apps.inference.batch.SlideDataset
  manifest: "@manifest"
  dataset_dir: "@dataset_dir"
  mpp: "@mpp"
  tumor_label: "@tumor_label"
  skip: "@output_dir"
evaluator:
  _target_: monai_apps.inference.batch.SlideEvaluator
  model: "@slide_model"
  dataset: "@dataset"
  output_dir: "@output_dir"
