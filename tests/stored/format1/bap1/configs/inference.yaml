manifest: null
dataset_dir: null
output_dir: null
mpp: null
tumor_label: null
bundle_root:
  _target_: monai_apps.inference.workflow.bundle_root
device:
  _target_: monai_apps.inference.ranks.default_device
inference:
- _target_: monai_apps.inference.workflow.check_command_line
  model: bap1
  recipe: inference.yaml
  required:
  - output_dir
- _target_: monai_apps.inference.workflow.adopt_trained_network
  bundle_root: '@bundle_root'
  model: bap1
- $@evaluator.run()
run: '%inference'
backbone: resnet10t
crop: 0.875
network_def:
  _target_: monai_apps.networks.TileClassifier
  backbone: '@backbone'
  channels:
  - 8
  - 8
  - 8
  - 8
  stem_width: 8
  stem_type: deep
head_def:
  _target_: monai_apps.networks.RegionUNet
  in_channels: $@network_def.num_features
  channels:
  - 4
  - 8
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - _target_: monai_apps.transforms.CenterCrop
    share: '@crop'
inferer:
  _target_: SimpleInferer
slide_model:
  _target_: monai_apps.inference.model.SlideModel
  bundle_root: '@bundle_root'
  network: '@network_def'
  head: '@head_def'
  preprocessing: '@preprocessing'
  inferer: '@inferer'
  device: '@device'
dataset:
  _target_: monai_apps.inference.batch.SlideDataset
  manifest: '@manifest'
  dataset_dir: '@dataset_dir'
  mpp: '@mpp'
  tumor_label: '@tumor_label'
  skip: '@output_dir'
evaluator:
  _target_: monai_apps.inference.batch.SlideEvaluator
  model: '@slide_model'
  dataset: '@dataset'
  output_dir: '@output_dir'
