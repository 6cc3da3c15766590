manifest: null
output_dir: null
dataset_dir: null
independent: false
mpp: null
tumor_label: null
run_name: null
parent_run: null
keep_sites_apart: false
seed: 0
backbone: resnet10t
pretrained: false
head_only: false
tile_um: 64
tile_px: 32
max_background: 0.5
min_focus: 0.2
stain_normalization: false
stain_augmentation: 0.5
epochs: 8
patience: 30
batch_size: 32
tiles_per_pass: 32
learning_rate: 0.01
weight_decay: 4.0e-05
label_smoothing: 0.069
average_decay: 0
min_crop_area: 0.1
hue: 0.05
max_steps: null
tiles_per_epoch: 640
val_tiles_per_slide: 64
cache_gb: 100.0
recipe: tumornet
bundle_root: null
study_splits: null
device:
  _target_: monai_apps.steps.default_device
amp: $torch.device(@device).type == 'cuda'
training:
- _target_: monai_apps.training.start
run:
- _target_: monai_apps.training.start
cohort:
  _target_: monai_apps.training.TrainingCohort
  target: tumornet
  manifest: '@manifest'
  dataset_dir: '@dataset_dir'
  seed: '@seed'
  keep_sites_apart: '@keep_sites_apart'
  study_splits: '@study_splits'
  pretrained: '@pretrained'
  independent: '@independent'
  mpp: '@mpp'
  tumor_label: '@tumor_label'
tiling:
  _target_: monai_apps.steps.Tiling
  tile_um: '@tile_um'
  tile_px: '@tile_px'
  max_background: '@max_background'
  min_focus: '@min_focus'
tile_steps:
- _target_: monai_apps.steps.NormalizeStain
  _disabled_: $not @stain_normalization
cache:
  _target_: monai_apps.transforms.TileCache
  folder: '@output_dir'
  gigabytes: '@cache_gb'
tiles:
  _target_: monai_apps.training.CohortTiles
  cohort: '@cohort'
  tiling: '@tiling'
  tile_steps: '@tile_steps'
  cache: '@cache'
stages:
- _target_: monai_apps.training.Stage
  network: '@network'
  weights: model
  trainer: '@train::trainer'
  evaluator: '@validate::evaluator'
  patience: '@patience'
  saved:
    lr_scheduler: '@lr_scheduler'
outputs: 2
network_def:
  _target_: monai_apps.networks.TileClassifier
  backbone: '@backbone'
  num_classes: '@outputs'
  auxiliary_head: $@tile_px >= 299
  drop_rate: 0.2
  channels:
  - 8
  - 8
  - 8
  - 8
  stem_width: 8
  stem_type: deep
head_def: null
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
encoder:
  _target_: monai_apps.steps.TileEncoder
  network: '@network'
  tiling: '@tiling'
  tile_transform: '@validate::dataset::transform'
  preprocessing: '@preprocessing'
  inferer: '@validate::inferer'
  device: '@device'
initial_network:
  _target_: monai_apps.networks.load_pretrained
  network: '@network_def'
  pretrained: '@pretrained'
  head_only: '@head_only'
network: $@initial_network.to(@device)
augmentation:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - _target_: monai_apps.transforms.RandFlip
  - _target_: monai_apps.transforms.RandQuarterTurn
  - _target_: monai_apps.transforms.RandStain
    strength: '@stain_augmentation'
  - _target_: monai_apps.transforms.RandColorJitter
    brightness: 0.15
    saturation: 0.25
    hue: '@hue'
    contrast: 0.2
loss:
  _target_: monai_apps.networks.TileLoss
  label_smoothing: '@label_smoothing'
  auxiliary_weight: 0.4
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: '@learning_rate'
  fused: true
  weight_decay: '@weight_decay'
lr_scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  optimizer: '@optimizer'
  T_max: '@epochs'
average:
  _target_: monai_apps.training.WeightAverage
  network: '@network'
  decay: '@average_decay'
train:
  network: '@network'
  dataset:
    _target_: monai_apps.transforms.WSITileDataset
    data: $@tiles.records('train')
    tile_um: '@tile_um'
    tile_px: '@tile_px'
    cache: '@cache'
    transform: null
  dataloader:
    _target_: ThreadDataLoader
    dataset: '@train::dataset'
    batch_sampler:
      _target_: monai_apps.training.ShuffledBatches
      dataset: '@train::dataset'
      batch_size: '@batch_size'
      tiles_per_epoch: '@tiles_per_epoch'
      seed: '@seed'
  inferer:
    _target_: SimpleInferer
  handlers:
  - '@average'
  - _target_: LrScheduleHandler
    lr_scheduler: '@lr_scheduler'
    print_lr: false
  - _target_: ValidationHandler
    validator: '@validate::evaluator'
    interval: 1
  trainer:
    _target_: monai_apps.training.TileTrainer
    device: '@device'
    amp: '@amp'
    seed: '@seed'
    max_epochs: '@epochs'
    max_steps: '@max_steps'
    tiles_per_pass: '@tiles_per_pass'
    train_data_loader: '@train::dataloader'
    prepare_batch:
      _target_: monai_apps.transforms.PrepareOnDevice
      transform: '@augmentation'
    network: '@train::network'
    inferer: '@train::inferer'
    loss_function: '@loss'
    optimizer: '@optimizer'
    train_handlers: '@train::handlers'
validate:
  dataset:
    _target_: monai_apps.transforms.WSITileDataset
    data: $@tiles.records('val', per_slide=@val_tiles_per_slide)
    tile_um: '@tile_um'
    tile_px: '@tile_px'
    cache: '@cache'
    transform:
      _target_: monai_apps.transforms.without_random
      transform: '@train::dataset::transform'
  dataloader:
    _target_: ThreadDataLoader
    dataset: '@validate::dataset'
    batch_sampler:
      _target_: monai_apps.training.ordered_batches
      dataset: '@validate::dataset'
      batch_size: '@tiles_per_pass'
  inferer:
    _target_: SimpleInferer
  key_metric:
    val_auc:
      _target_: monai_apps.training.ValidationAUC
      level: tile
  handlers: []
  evaluator:
    _target_: SupervisedEvaluator
    device: '@device'
    amp: false
    val_data_loader: '@validate::dataloader'
    prepare_batch:
      _target_: monai_apps.transforms.PrepareOnDevice
      transform: '@preprocessing'
    network: $@average.module
    inferer: '@validate::inferer'
    key_val_metric: '@validate::key_metric'
    val_handlers: '@validate::handlers'
    decollate: false
familiarity:
  _target_: monai_apps.training.fit_familiarity
  tiles: '@tiles'
  stain_augmentation: '@stain_augmentation'
