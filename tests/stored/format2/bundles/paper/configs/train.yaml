manifest: null
output_dir: null
target: bap1
classes: null
dataset_dir: null
tumornet: null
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
crop: 0.875
max_background: 0.5
min_focus: 0.2
stain_normalization: true
stain_augmentation: 0.5
region: tumor
tumor_cover: 0.5
folds: 2
fold: null
epochs: 8
batch_size: 32
tiles_per_pass: 32
learning_rate: 0.01
weight_decay: 0.0005
hue: 0.05
region_epochs: 12
region_learning_rate: 0.001
error_rate: 0.25
max_steps: null
tiles_per_epoch: 384
val_tiles_per_slide: 64
cache_gb: 100.0
recipe: bap1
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
  target: '@target'
  manifest: '@manifest'
  classes: '@classes'
  dataset_dir: '@dataset_dir'
  seed: '@seed'
  keep_sites_apart: '@keep_sites_apart'
  study_splits: '@study_splits'
  tumornet: '@tumornet'
  pretrained: '@pretrained'
  independent: '@independent'
  folds: '@folds'
  fold: '@fold'
  mpp: '@mpp'
  tumor_label: '@tumor_label'
  region: '@region'
finder: $@cohort.finder(@device)
tiling:
  _target_: monai_apps.steps.Tiling
  tile_um: '@tile_um'
  tile_px: '@tile_px'
  max_background: '@max_background'
  min_focus: '@min_focus'
tile_steps:
- _target_: monai_apps.steps.TumorRegion
  cover: '@tumor_cover'
  finder: '@finder'
  _disabled_: $@region == 'tissue'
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
  saved:
    lr_scheduler: '@lr_scheduler'
- _target_: monai_apps.training.Stage
  network: '@unet::network'
  weights: head
  trainer: '@unet::trainer'
  evaluator: '@unet::evaluator'
  name: region
outputs: $len(@classes) if @classes else 2
network_def:
  _target_: monai_apps.networks.TileClassifier
  backbone: '@backbone'
  num_classes: '@outputs'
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
  num_classes: '@outputs'
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - _target_: monai_apps.transforms.CenterCrop
    share: '@crop'
encoder:
  _target_: monai_apps.steps.TileEncoder
  network: '@network'
  tiling: '@tiling'
  tile_transform: '@validate::dataset::transform'
  preprocessing: '@preprocessing'
  inferer: '@validate::inferer'
  with_features: true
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
  - _target_: monai_apps.transforms.RandCrop
    share: '@crop'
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
  balance: $@train::dataset.labels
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
train:
  network: '@network'
  dataset:
    _target_: monai_apps.transforms.WSITileDataset
    data: $@tiles.records('train', @fold)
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
    data: $@tiles.records('val', @fold, per_slide=@val_tiles_per_slide)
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
    network: '@network'
    inferer: '@validate::inferer'
    key_val_metric: '@validate::key_metric'
    val_handlers: '@validate::handlers'
    decollate: false
unet:
  network: $@head_def.to(@device)
  slides:
    _target_: monai_apps.training.slide_features
    tiles: '@tiles'
    encoder: '@encoder'
    role: train
    fold: '@fold'
  val_slides:
    _target_: monai_apps.training.slide_features
    tiles: '@tiles'
    encoder: '@encoder'
    role: val
    fold: '@fold'
  dataset:
    _target_: monai_apps.training.HeadDataset
    slides: '@unet::slides'
    head: '@unet::network'
  val_dataset:
    _target_: monai_apps.training.HeadDataset
    slides: '@unet::val_slides'
    head: '@unet::network'
  optimizer:
    _target_: torch.optim.AdamW
    params: $@unet::network.parameters()
    lr: '@region_learning_rate'
    weight_decay: '@weight_decay'
  evaluator:
    _target_: SupervisedEvaluator
    device: '@device'
    val_data_loader:
      _target_: DataLoader
      dataset: '@unet::val_dataset'
    network: '@unet::network'
    key_val_metric:
      val_auc:
        _target_: monai_apps.training.ValidationAUC
        level: tile
    decollate: false
  trainer:
    _target_: monai_apps.training.TileTrainer
    device: '@device'
    seed: '@seed'
    max_epochs: '@region_epochs'
    max_steps: '@max_steps'
    train_data_loader:
      _target_: DataLoader
      dataset: '@unet::dataset'
      shuffle: true
    network: '@unet::network'
    loss_function: '@loss'
    optimizer: '@unet::optimizer'
    train_handlers:
    - _target_: ValidationHandler
      validator: '@unet::evaluator'
      interval: 1
familiarity:
  _target_: monai_apps.training.fit_familiarity
  tiles: '@tiles'
  stain_augmentation: '@stain_augmentation'
calibration:
  _target_: monai_apps.training.fit_rule
  _mode_: callable
  error_rate: '@error_rate'
