title: TumorNet at 20x, 10x and 5x
model: tumornet
members:
  20x: {settings: {tile_um: 149.5}}
  10x: {settings: {tile_um: 299}}
  5x: {settings: {tile_um: 598}}
