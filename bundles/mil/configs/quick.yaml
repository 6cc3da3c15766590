# An overlay for a CPU: a frozen ResNet-18 and a short schedule.
backbone: resnet18.tv_in1k
pretrained: true
epochs: 4
learning_rate: 0.0003
# >>> shared/quick_optimizer.yaml.j2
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
