# >>> shared/braf_paper_quick.yaml.j2
# An overlay for a CPU: a pretrained ResNet-18 and a short schedule.
backbone: resnet18.tv_in1k
pretrained: true
epochs: 4
tiles_per_epoch: 640
val_tiles_per_slide: 64
batch_size: 32
tiles_per_pass: 32
learning_rate: 0.0003
hue: 0.05
stain_augmentation: 0.5  # the best remedy for another lab's stain in docs/measurements.md
average_decay: 0

# No zoom, which would blur the size of nuclei, and milder colours: a short run cannot learn to undo them.
augmentation#transforms:
- _target_: monai_apps.transforms.ToUnitRange
- _target_: monai_apps.transforms.RandFlip
- _target_: monai_apps.transforms.RandQuarterTurn
- {_target_: monai_apps.transforms.RandStain, strength: "@stain_augmentation"}
- {_target_: monai_apps.transforms.RandColorJitter, brightness: 0.15, saturation: 0.25, hue: "@hue", contrast: 0.2}
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
  fused: true
  weight_decay: "@weight_decay"
lr_scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  optimizer: "@optimizer"
  T_max: "@epochs"
# <<<
