# BAP1 loss in uveal melanoma: ResNet-18 on tiles, then a U-Net over the tile grid, in five folds.
#
#   python -m monai.bundle run training --config_file bundles/bap1/configs/train.yaml \
#       --manifest cohort.csv --output_dir runs/bap1 \
#       --tumornet runs/tumornet
#
# Each key below is also an option: --epochs 10.

manifest: null          # the cohort's table, one row a slide
output_dir: null        # becomes the trained bundle
dataset_dir: .          # where a relative manifest is looked for
tumornet: null          # a trained TumorNet, for slides with no outlines
independent: false      # true declares that a given bundle with no eval/splits.csv saw none of these patients
mpp: null               # µm per pixel, for slides with no usable scale
tumor_label: null       # the name of the outlines that are tumour, if it is not "tumor"
run_name: null          # in MLflow; by default the name of output_dir
parent_run: null        # the id of an MLflow run to nest this one in
keep_sites_apart: false # true draws the splits by site, so that the test sites are new to the model
seed: 0

backbone: resnet18.tv_in1k  # a timm name
pretrained: true        # ImageNet; or false, or the path of weights
head_only: false        # with pretrained weights, train the last layer alone
tile_um: 256            # the paper also tried 128 and 512
tile_px: 256
crop: 0.875             # the share of a tile's side that the network sees: 224 of 256 px
max_background: 0.5     # the share of glass that a tile may hold; 1 keeps every tile with some tissue
min_focus: 0.2          # tiles and slides below this are blurred; 0 keeps them
stain_normalization: true  # maps each slide's stains to standard ones, in training and in prediction
stain_augmentation: 0   # how far each stain's strength varies in training; 0.5 is 50%
tumor_cover: 0.9        # a tile must be more than this much tumour
folds: 5
fold: null              # one fold alone, counted from 0

epochs: 30
batch_size: 64          # tiles in one optimiser step
tiles_per_pass: 64      # tiles in memory at once, and so in one batch norm
learning_rate: 0.001
weight_decay: 0.0005
hue: 0.1                # in turns; the paper's text can also be read as 0.4
region_epochs: 100
region_learning_rate: 0.0001
error_rate: 0.1         # of each class, under the conformal rule; close cases are indeterminate
max_steps: null         # cuts each stage short
tiles_per_epoch: null   # by default every training tile
val_tiles_per_slide: null  # for choosing the epoch; the reported metrics take every tile
cache_gb: 100           # decoded tiles on disk, in output_dir, while the run lasts

# --- The workflow. Change any component here, or in an overlay.

model: bap1
bundle_root: {_target_: monai_apps.inference.workflow.bundle_root}
device: {_target_: monai_apps.inference.ranks.default_device}
amp: $torch.device(@device).type == 'cuda'

training:
- {_target_: monai_apps.inference.workflow.check_command_line, model: bap1, recipe: train.yaml, required: [manifest, output_dir]}
- $@job.begin()
- $@job.fit('train', 'region')
- $@job.save_bundle(@stain_augmentation, @error_rate)
- $@job.evaluate()
- $@job.publish_results()
run: "%training"

job:
  _target_: monai_apps.training.job.TrainingJob
  tiles: "@tiles"
  output_dir: "@output_dir"
  run_name: "@run_name"
  parent_run: "@parent_run"
cohort:
  _target_: monai_apps.training.cohort.TrainingCohort
  model: "@model"
  manifest: "@manifest"
  dataset_dir: "@dataset_dir"
  seed: "@seed"
  keep_sites_apart: "@keep_sites_apart"
  tumornet: "@tumornet"
  pretrained: "@pretrained"
  independent: "@independent"
  folds: "@folds"
  fold: "@fold"
  mpp: "@mpp"
  tumor_label: "@tumor_label"
cache:
  _target_: monai_apps.transforms.TileCache
  folder: "@output_dir"
  gigabytes: "@cache_gb"
tiling:
  _target_: monai_apps.slides.grid.Tiling
  tile_um: "@tile_um"
  tile_px: "@tile_px"
  max_background: "@max_background"
  min_focus: "@min_focus"
tiles:
  _target_: monai_apps.training.tiles.CohortTiles
  cohort: "@cohort"
  tiling: "@tiling"
  stain_normalization: "@stain_normalization"
  tumor_cover: "@tumor_cover"
  cache: "@cache"
  device: "@device"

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
initial_network:
  _target_: monai_apps.networks.load_pretrained
  network: "@network_def"
  pretrained: "@pretrained"
  head_only: "@head_only"
network: $@initial_network.to(@device)
augmentation:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - {_target_: monai_apps.transforms.RandCrop, share: "@crop"}
  - _target_: monai_apps.transforms.RandFlip
  - {_target_: monai_apps.transforms.RandStain, strength: "@stain_augmentation"}
  - {_target_: monai_apps.transforms.RandColorJitter, brightness: 0.4, saturation: 0.4, hue: "@hue", contrast: 0.4}
loss:
  _target_: monai_apps.networks.TileLoss
  balance: $@train#dataset.labels
optimizer:
  _target_: torch.optim.SGD
  params: $@network.parameters()
  lr: "@learning_rate"
  momentum: 0.9
  weight_decay: "@weight_decay"
lr_scheduler:
  _target_: torch.optim.lr_scheduler.MultiStepLR
  optimizer: "@optimizer"
  milestones: [10, 20]
  gamma: 0.2

train:
  network: "@network"
  dataset:
    _target_: monai_apps.transforms.WSITileDataset
    data: $@tiles.records('train', @fold)
    tile_um: "@tile_um"
    tile_px: "@tile_px"
    cache: "@cache"
  dataloader:
    _target_: ThreadDataLoader
    dataset: "@train#dataset"
    batch_sampler:
      _target_: monai_apps.training.batches.ShuffledBatches
      dataset: "@train#dataset"
      batch_size: "@batch_size"
      tiles_per_epoch: "@tiles_per_epoch"
      seed: "@seed"
  inferer: {_target_: SimpleInferer}
  best:
    _target_: monai_apps.training.validation.KeepBest
    network: "@network"
    validator: "@validate#evaluator"
    path: $@job.weights_file('model', @fold)
  curves:
    _target_: monai_apps.training.handlers.Curves
    validator: "@validate#evaluator"
    run: $@job.run_of(@fold)
    fold: "@fold"
  handlers:
  - {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false}
  - {_target_: ValidationHandler, validator: "@validate#evaluator", interval: 1}
  - "@train#best"
  - "@train#curves"
  - _target_: monai_apps.training.checkpoint.Checkpoint
    path: $@job.checkpoint_file('train', @fold)
    parts:
      network: "@network"
      optimizer: "@optimizer"
      lr_scheduler: "@lr_scheduler"
      best: "@train#best"
      curves: "@train#curves"
  trainer:
    _target_: monai_apps.training.trainer.TileTrainer
    device: "@device"
    amp: "@amp"
    seed: "@seed"
    max_epochs: "@epochs"
    max_steps: "@max_steps"
    tiles_per_pass: "@tiles_per_pass"
    train_data_loader: "@train#dataloader"
    prepare_batch: {_target_: monai_apps.transforms.PrepareOnDevice, transform: "@augmentation"}
    network: "@train#network"
    inferer: "@train#inferer"
    loss_function: "@loss"
    optimizer: "@optimizer"
    train_handlers: "@train#handlers"

validate:
  dataset:
    _target_: monai_apps.transforms.WSITileDataset
    data: $@tiles.records('val', @fold, per_slide=@val_tiles_per_slide)
    tile_um: "@tile_um"
    tile_px: "@tile_px"
    cache: "@cache"
  dataloader:
    _target_: ThreadDataLoader
    dataset: "@validate#dataset"
    batch_sampler: {_target_: monai_apps.training.batches.ordered_batches, dataset: "@validate#dataset", batch_size: "@tiles_per_pass"}
  inferer: {_target_: SimpleInferer}
  key_metric:
    val_auc: {_target_: monai_apps.training.validation.ValidationAUC, level: tile}
  handlers: []
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    amp: "@amp"
    val_data_loader: "@validate#dataloader"
    prepare_batch: {_target_: monai_apps.transforms.PrepareOnDevice, transform: "@preprocessing"}
    network: "@network"
    inferer: "@validate#inferer"
    key_val_metric: "@validate#key_metric"
    val_handlers: "@validate#handlers"
    decollate: false

# The second stage, on the features of the same fold's best tile network. A step is one slide.
region:
  network: $@head_def.to(@device)
  dataset:
    _target_: monai_apps.training.features.HeadDataset
    head: "@region#network"
    slides:
      _target_: monai_apps.training.features.trained_features
      tiles: "@tiles"
      role: train
      fold: "@fold"
      network: "@network"
      preprocessing: "@preprocessing"
  val_dataset:
    _target_: monai_apps.training.features.HeadDataset
    head: "@region#network"
    slides:
      _target_: monai_apps.training.features.trained_features
      tiles: "@tiles"
      role: val
      fold: "@fold"
      network: "@network"
      preprocessing: "@preprocessing"
  optimizer:
    _target_: torch.optim.SGD
    params: $@region#network.parameters()
    lr: "@region_learning_rate"
    momentum: 0.9
    weight_decay: "@weight_decay"
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: {_target_: DataLoader, dataset: "@region#val_dataset"}
    network: "@region#network"
    key_val_metric:
      val_auc: {_target_: monai_apps.training.validation.ValidationAUC, level: tile}
    decollate: false
  best:
    _target_: monai_apps.training.validation.KeepBest
    network: "@region#network"
    validator: "@region#evaluator"
    path: $@job.weights_file('head', @fold)
  curves:
    _target_: monai_apps.training.handlers.Curves
    validator: "@region#evaluator"
    run: $@job.run_of(@fold)
    stage: region
    fold: "@fold"
  trainer:
    _target_: monai_apps.training.trainer.TileTrainer
    device: "@device"
    seed: "@seed"
    max_epochs: "@region_epochs"
    max_steps: "@max_steps"
    train_data_loader: {_target_: DataLoader, dataset: "@region#dataset", shuffle: true}
    network: "@region#network"
    loss_function: "@loss"
    optimizer: "@region#optimizer"
    train_handlers:
    - {_target_: ValidationHandler, validator: "@region#evaluator", interval: 1}
    - "@region#best"
    - "@region#curves"
    - _target_: monai_apps.training.checkpoint.Checkpoint
      path: $@job.checkpoint_file('region', @fold)
      parts: {network: "@region#network", optimizer: "@region#optimizer", best: "@region#best", curves: "@region#curves"}
