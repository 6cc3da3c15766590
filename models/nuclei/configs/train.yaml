manifest: null
output_dir: null
dataset_dir: null
mpp: null
title: monuseg
run_name: null
parent_run: null
seed: 0
pretrained: false
epochs: 40
crops_per_epoch: 1200
crop_px: 96
batch_size: 12
learning_rate: 0.004
weight_decay: 0.01
stain_augmentation: 0.4
amp: true
max_steps: null
recipe: nuclei
bundle_root: null
device:
  _target_: monai_apps.steps.default_device
training:
- _target_: monai_apps.training.start_segmenter
run:
- _target_: monai_apps.training.start_segmenter
pictures:
  _target_: monai_apps.training.LabelledPictures
  manifest: '@manifest'
  dataset_dir: '@dataset_dir'
  mpp: '@mpp'
  seed: '@seed'
  pretrained: '@pretrained'
stages:
- _target_: monai_apps.training.Stage
  network: '@network'
  weights: model
  trainer: '@train::trainer'
  evaluator: '@validate::evaluator'
  saved:
    lr_scheduler: '@lr_scheduler'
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
network: $@pictures.with_starting_weights(@network_def).to(@device)
augmentation:
  _target_: Compose
  transforms:
  - '@preprocessing'
  - _target_: monai_apps.transforms.RandStain
    strength: '@stain_augmentation'
  - _target_: monai_apps.transforms.RandColorJitter
    brightness: 0.15
    saturation: 0.25
    hue: 0.04
    contrast: 0.25
loss:
  _target_: torch.nn.CrossEntropyLoss
  weight: $torch.tensor([1.0, 1.0, 1.5], device=@device)
  ignore_index: -1
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: '@learning_rate'
  weight_decay: '@weight_decay'
lr_scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  optimizer: '@optimizer'
  T_max: '@epochs'
train:
  dataset:
    _target_: Dataset
    data: $@pictures.records('train', at_least=@crops_per_epoch)
    transform:
      _target_: Compose
      transforms:
      - _target_: RandSpatialCropd
        keys:
        - image
        - label
        roi_size: $3 * @crop_px // 2
      - _target_: RandFlipd
        keys:
        - image
        - label
        prob: 0.5
        spatial_axis: 0
      - _target_: RandAffined
        keys:
        - image
        - label
        spatial_size:
        - '@crop_px'
        - '@crop_px'
        prob: 1.0
        rotate_range: 3.1416
        scale_range:
        - - -0.35
          - 0.15
        - - -0.35
          - 0.15
        translate_range:
        - 24
        - 24
        mode:
        - bilinear
        - nearest
      - _target_: RandGaussianSmoothd
        keys: image
        prob: 0.15
        sigma_x:
        - 0.3
        - 1.0
        sigma_y:
        - 0.3
        - 1.0
      - _target_: ToTensord
        keys:
        - image
        - label
        track_meta: false
      - _target_: monai_apps.transforms.ToInsideAndEdged
  dataloader:
    _target_: DataLoader
    dataset: '@train::dataset'
    batch_sampler:
      _target_: monai_apps.training.ShuffledBatches
      dataset: '@train::dataset'
      batch_size: '@batch_size'
      tiles_per_epoch: '@crops_per_epoch'
      seed: '@seed'
  inferer: '@inferer'
  trainer:
    _target_: monai_apps.training.TileTrainer
    device: '@device'
    amp: '@amp'
    seed: '@seed'
    max_epochs: '@epochs'
    max_steps: '@max_steps'
    train_data_loader: '@train::dataloader'
    prepare_batch:
      _target_: monai_apps.transforms.PrepareOnDevice
      transform: '@augmentation'
    network: '@network'
    inferer: '@train::inferer'
    loss_function: '@loss'
    optimizer: '@optimizer'
    train_handlers:
    - _target_: LrScheduleHandler
      lr_scheduler: '@lr_scheduler'
      print_lr: false
    - _target_: ValidationHandler
      validator: '@validate::evaluator'
      interval: 1
validate:
  dataset:
    _target_: Dataset
    data: $@pictures.records('val')
    transform:
      _target_: monai_apps.transforms.ToInsideAndEdged
  evaluator:
    _target_: SupervisedEvaluator
    device: '@device'
    val_data_loader:
      _target_: DataLoader
      dataset: '@validate::dataset'
    prepare_batch:
      _target_: monai_apps.transforms.PrepareOnDevice
      transform: '@preprocessing'
    network: '@network'
    inferer: '@inferer'
    key_val_metric:
      val_f1:
        _target_: monai_apps.training.ValidationF1
    decollate: false
