manifest: bags/cohort.csv
output_dir: study/model
target: nras
classes:
- wildtype
- mutant
dataset_dir: .
tumornet: null
independent: false
mpp: null
tumor_label: null
run_name: all
parent_run: d00ea1d180704445864650731c914e7f
keep_sites_apart: false
seed: 0
backbone: null
pretrained: true
head_only: false
tile_um: 112.0
tile_px: 224
max_background: 0.5
min_focus: 0.2
stain_normalization: false
stain_augmentation: 0.0
region: tissue
tumor_cover: 0.5
use_outlines: true
folds: 2
fold: null
train_share: 1.0
one_slide_per_patient: false
epochs: 20
patience: null
batch_size: 160
tiles_per_pass: 40
learning_rate: 0.002
weight_decay: 0.01
label_smoothing: 0.2
average_decay: 0.9999
min_crop_area: 0.1
hue: 0.2
error_rate: 0.1
max_steps: null
tiles_per_epoch: null
val_tiles_per_slide: null
cache_gb: 100.0
recipe: braf
bundle_root: null
study_splits: study/folds/all/splits.csv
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
  mpp: '@mpp'
  tumor_label: '@tumor_label'
  region: '@region'
  folds: '@folds'
  fold: '@fold'
  use_outlines: '@use_outlines'
  train_share: '@train_share'
finder: $@cohort.finder(@device)
tiling: null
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
  one_slide_per_patient: '@one_slide_per_patient'
  cache: null
  encoder: '@encoder'
  imported: '@feature_kind'
  on_grid: $@head == 'unet'
stages:
- _target_: monai_apps.training.Stage
  network: '@network'
  weights: head
  trainer: '@train::trainer'
  evaluator: '@validate::evaluator'
  patience: '@patience'
  keep_last: $not @patience
  saved:
    lr_scheduler: '@lr_scheduler'
outputs: $len(@classes) if @classes else 2
network_def:
  _target_: monai_apps.networks.NoEncoder
  width: $@feature_kind.width
head_def:
  _target_: monai_apps.networks.slide_head
  kind: '@head'
  in_channels: $@network_def.num_features
  num_classes: '@outputs'
preprocessing:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
encoder: null
initial_network: '@head_def'
network:
  _target_: monai_apps.training.standardized
  head: '@head_def'
  slides: '@train_slides'
  device: '@device'
augmentation:
  _target_: Compose
  transforms:
  - _target_: monai_apps.transforms.ToUnitRange
  - _target_: monai_apps.transforms.RandResizedCrop
    area:
    - '@min_crop_area'
    - 1
    aspect:
    - 0.75
    - 1.33
  - _target_: monai_apps.transforms.RandFlip
    vertical: false
  - _target_: monai_apps.transforms.RandStain
    strength: '@stain_augmentation'
  - _target_: monai_apps.transforms.RandColorJitter
    shift: 0.1255
    saturation: 0.5
    hue: '@hue'
    contrast: 0.5
loss:
  _target_: monai_apps.networks.TileLoss
  balance: $@train::dataset.labels
  label_smoothing: '@label_smoothing'
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: '@learning_rate'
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
    _target_: monai_apps.training.HeadDataset
    slides: '@train_slides'
    head: '@network'
    most: '@tiles_per_slide'
    at_random: true
  dataloader:
    _target_: torch.utils.data.DataLoader
    dataset: '@train::dataset'
    shuffle: true
    batch_size: '@step_size'
    collate_fn: '@padded'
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
    amp: false
    seed: '@seed'
    max_epochs: '@epochs'
    max_steps: '@max_steps'
    tiles_per_pass: null
    train_data_loader: '@train::dataloader'
    prepare_batch: $monai.engines.default_prepare_batch
    network: '@train::network'
    inferer: '@train::inferer'
    loss_function: '@loss'
    optimizer: '@optimizer'
    train_handlers: '@train::handlers'
validate:
  dataset:
    _target_: monai_apps.training.HeadDataset
    slides: '@val_slides'
    head: '@network'
    most: '@tiles_per_slide'
  dataloader:
    _target_: torch.utils.data.DataLoader
    dataset: '@validate::dataset'
    batch_size: '@step_size'
    collate_fn: '@padded'
  inferer:
    _target_: SimpleInferer
  key_metric:
    val_auc:
      _target_: monai_apps.training.ValidationAUC
      level: slide
  handlers: []
  evaluator:
    _target_: SupervisedEvaluator
    device: '@device'
    amp: false
    val_data_loader: '@validate::dataloader'
    prepare_batch: $monai.engines.default_prepare_batch
    network: '@network'
    inferer: '@validate::inferer'
    key_val_metric: '@validate::key_metric'
    val_handlers: '@validate::handlers'
    decollate: false
familiarity:
  _target_: monai_apps.training.fit_familiarity
  tiles: '@tiles'
  stain_augmentation: 0
calibration:
  _target_: monai_apps.training.fit_rule
  _mode_: callable
  error_rate: '@error_rate'
head: attention
feature_cache: melapath-features
slides_per_step: 16
tiles_per_slide: 512
feature_kind:
  _target_: monai_apps.training.commonest_features
  cohort: '@cohort'
train_slides:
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
step_size: $@slides_per_step if @head == 'attention' else 1
padded:
  _target_: monai_apps.training.padded
  _mode_: callable
