title: BRAF by magnification and starting weights
model: braf
settings: {one_slide_per_patient: true}
tumornets:
  tumornet-20x: {settings: {tile_um: 149.5}}
  tumornet-10x: {settings: {tile_um: 299}}
  tumornet-5x: {settings: {tile_um: 598}}
members:
  20x-scratch: {tumornet: tumornet-20x, settings: {tile_um: 149.5, pretrained: false}}
  20x-imagenet: {tumornet: tumornet-20x, settings: {tile_um: 149.5, pretrained: true}}
  20x-tumornet: {tumornet: tumornet-20x, settings: {tile_um: 149.5, pretrained: "@tumornet"}}
  10x-scratch: {tumornet: tumornet-10x, settings: {tile_um: 299, pretrained: false}}
  10x-imagenet: {tumornet: tumornet-10x, settings: {tile_um: 299, pretrained: true}}
  10x-tumornet: {tumornet: tumornet-10x, settings: {tile_um: 299, pretrained: "@tumornet"}}
  5x-scratch: {tumornet: tumornet-5x, settings: {tile_um: 598, pretrained: false}}
  5x-imagenet: {tumornet: tumornet-5x, settings: {tile_um: 598, pretrained: true}}
  5x-tumornet: {tumornet: tumornet-5x, settings: {tile_um: 598, pretrained: "@tumornet"}}
