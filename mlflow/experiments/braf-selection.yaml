title: BRAF trained on outlined tiles and on tiles that TumorNet selects
model: braf
settings: {pretrained: "@tumornet", one_slide_per_patient: true}
tumornets:
  tumornet: {}
members:
  outlined: {tumornet: tumornet, settings: {use_outlines: true}}
  selected: {tumornet: tumornet, settings: {use_outlines: false}}
