# An overlay: start from ImageNet's weights. The learning rate follows, to 0.001.
pretrained: true
