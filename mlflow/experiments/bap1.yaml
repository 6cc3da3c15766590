title: BAP1 by tile size, fold and stage, against a DenseNet
model: bap1
report: bap1
members:
  128um: {settings: {tile_um: 128}}
  256um: {settings: {tile_um: 256}}
  512um: {settings: {tile_um: 512}}
  densenet: {settings: {tile_um: 256, backbone: densenet121.tv_in1k}}
