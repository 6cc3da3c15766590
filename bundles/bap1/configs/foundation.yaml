# An overlay: a frozen encoder, whose features are computed once, and a small head that is trained on them.
backbone: h-optimus-0   # or midnight, a timm name, a Hugging Face id, or a folder
pretrained: true        # or a folder with the files of a preset
head: attention         # or unet
feature_cache: melapath-features  # a folder that later runs reuse
tile_um: 112            # 224 px at 0.5 µm, as both presets were trained
tile_px: 224
epochs: 30
learning_rate: 0.0005
weight_decay: 0.01
batch_size: 1           # one slide
stain_normalization: false  # the encoders were trained on slides as they were scanned
stain_augmentation: 0   # cached features cannot be augmented
crop: 1

training#2: $@job.fit('train')
network_def:
  _target_: monai_apps.networks.load_encoder
  backbone: "@backbone"
  pretrained: "@pretrained"
  tile_px: "@tile_px"
initial_network: "@head_def"
head_def: {_target_: monai_apps.networks.slide_head, kind: "@head", in_channels: $@network_def.num_features}
encoder:
  _target_: monai_apps.inference.encoder.TileEncoder
  networks: ["@network_def"]
  preprocessing: "@preprocessing"
  tiling: "@tiling"
  stain_normalization: "@stain_normalization"
  device: "@device"
tiles#features: {_target_: monai_apps.inference.feature_cache.FeatureCache, encoder: "@encoder", folder: "@feature_cache"}
train_slides: {_target_: monai_apps.training.features.frozen_features, tiles: "@tiles", role: train, fold: "@fold"}
val_slides: {_target_: monai_apps.training.features.frozen_features, tiles: "@tiles", role: val, fold: "@fold"}
network: {_target_: monai_apps.training.features.standardized, head: "@head_def", slides: "@train_slides", device: "@device"}
loss: {_target_: monai_apps.networks.TileLoss, balance: $@train#dataset.labels}
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"
lr_scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, optimizer: "@optimizer", T_max: "@epochs"}

train#dataset: {_target_: monai_apps.training.features.HeadDataset, slides: "@train_slides", head: "@network"}
train#dataloader: {_target_: DataLoader, dataset: "@train#dataset", shuffle: true}
train#trainer#prepare_batch: $monai.engines.default_prepare_batch
train#trainer#amp: false
train#best#path: $@job.weights_file('head', @fold)
validate#dataset: {_target_: monai_apps.training.features.HeadDataset, slides: "@val_slides", head: "@network"}
validate#dataloader: {_target_: DataLoader, dataset: "@validate#dataset"}
validate#evaluator#prepare_batch: $monai.engines.default_prepare_batch
validate#evaluator#amp: false
