# An overlay: the paper's baseline, a DenseNet. Its settings were not published, so all else is as for ResNet-18.
backbone: densenet121.tv_in1k
