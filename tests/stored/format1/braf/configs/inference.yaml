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
  model: braf
  recipe: inference.yaml
  required:
  - output_dir
- _target_: monai_apps.inference.workflow.adopt_trained_network
  bundle_root: '@bundle_root'
  model: braf
- $@evaluator.run()
run: '%inference'
backbone: inception_v3
tile_px: 299
network_def:
  _target_: monai_apps.networks.FrozenEncoder
  description: '{"architecture": "resnet10t", "options": {"channels": [8, 8, 8, 8], "stem_width": 8, "stem_type": "deep",
    "in_chans": 3, "global_pool": "avg"}, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}'
  tile_px: 32
head_def:
  _target_: monai_apps.networks.slide_head
  kind: '@head'
  in_channels: $@network_def.num_features
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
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
head: attention
