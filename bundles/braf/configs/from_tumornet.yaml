# An overlay: start from the weights of --tumornet, which must have the same backbone.
pretrained: "@tumornet"
