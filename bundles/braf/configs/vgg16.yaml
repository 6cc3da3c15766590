# An overlay: VGG16 as the paper trained it with PathCNN.
backbone: vgg16.tv_in1k
tile_px: 224
epochs: 50
batch_size: 32
learning_rate: $0.001 if @pretrained else 0.1
# >>> shared/pathcnn.yaml.j2
weight_decay: 0
label_smoothing: 0
average_decay: 0
hue: 0.05
+network_def: {leaky: true, xavier: true, drop_rate: 0.1}
augmentation#transforms:
- _target_: monai_apps.transforms.ToUnitRange
- {_target_: monai_apps.transforms.RandFlip, vertical: false}
- _target_: monai_apps.transforms.RandQuarterTurn
- {_target_: monai_apps.transforms.RandStain, strength: "@stain_augmentation"}
- {_target_: monai_apps.transforms.RandColorJitter, brightness: 0.25, saturation: 0.25, hue: "@hue", contrast: 0.25}
optimizer:
  _target_: torch.optim.SGD
  params: $@network.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"
lr_scheduler: {_target_: torch.optim.lr_scheduler.ConstantLR, optimizer: "@optimizer", factor: 1}
# <<<
