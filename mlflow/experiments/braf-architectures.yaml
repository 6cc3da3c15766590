title: BRAF with three architectures, from scratch
model: braf
settings: {pretrained: false, one_slide_per_patient: true}
members:
  inception_v3: {settings: {backbone: inception_v3}}
  vgg16: {overlays: [vgg16], settings: {backbone: vgg16.tv_in1k}}
  resnet18: {overlays: [resnet18], settings: {backbone: resnet18.tv_in1k}}
