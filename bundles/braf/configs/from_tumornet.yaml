# An overlay: start from the weights of --tumornet, which must have the same backbone.
pretrained: "@tumornet"
training#0#required: [manifest, output_dir, tumornet]
