# An overlay: a frozen encoder, whose features are computed once, and a small head that is trained on them.
backbone: h-optimus-0   # or midnight, a timm name, a Hugging Face id, or a folder
pretrained: true        # or a folder with the files of a preset
head: attention         # or unet
feature_cache: melapath-features  # a folder that later runs reuse
tile_um: 112.0          # 224 px at 0.5 µm, as both presets were trained
tile_px: 224
epochs: 30
learning_rate: 0.0005
weight_decay: 0.01
stain_normalization: false  # the encoders were trained on slides as they were scanned

network_def: {_target_: monai_apps.networks.load_encoder, backbone: "@backbone", pretrained: "@pretrained", tile_px: "@tile_px"}
head_def: {_target_: monai_apps.networks.slide_head, kind: "@head", in_channels: $@network_def.num_features, num_classes: "@outputs"}
initial_network: "@head_def"
preprocessing#transforms: [{_target_: monai_apps.transforms.ToUnitRange}]
encoder:
  _target_: monai_apps.training.CachedEncoder
  folder: "@feature_cache"
  network: "@network_def"
  tiling: "@tiling"
  preprocessing: "@preprocessing"
  inferer: {_target_: SimpleInferer}
  device: "@device"
tiles#encoder: "@encoder"
tiles#cache: null
familiarity#stain_augmentation: 0  # cached features cannot be augmented

train_slides: {_target_: monai_apps.training.slide_features, tiles: "@tiles", encoder: "@encoder", role: train, fold: "@fold"}
val_slides: {_target_: monai_apps.training.slide_features, tiles: "@tiles", encoder: "@encoder", role: val, fold: "@fold"}
network: {_target_: monai_apps.training.standardized, head: "@head_def", slides: "@train_slides", device: "@device"}
loss: {_target_: monai_apps.networks.TileLoss, balance: $@train#dataset.labels}
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"
lr_scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, optimizer: "@optimizer", T_max: "@epochs"}

# One stage, in which a step is one slide.
stages:
- _target_: monai_apps.training.Stage
  network: "@network"
  weights: head
  trainer: "@train#trainer"
  evaluator: "@validate#evaluator"
  saved: {lr_scheduler: "@lr_scheduler"}
train#dataset: {_target_: monai_apps.training.HeadDataset, slides: "@train_slides", head: "@network"}
train#dataloader: {_target_: DataLoader, dataset: "@train#dataset", shuffle: true}
train#trainer#prepare_batch: $monai.engines.default_prepare_batch
train#trainer#tiles_per_pass: null
train#trainer#amp: false
validate#dataset: {_target_: monai_apps.training.HeadDataset, slides: "@val_slides", head: "@network"}
validate#dataloader: {_target_: DataLoader, dataset: "@validate#dataset"}
validate#evaluator#prepare_batch: $monai.engines.default_prepare_batch
validate#evaluator#amp: false
