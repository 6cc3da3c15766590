title: The BRAF paper's best model on an external cohort
model: braf
needs_external: true
settings: {pretrained: "@tumornet", one_slide_per_patient: true}
tumornets:
  tumornet: {}
members:
  braf: {tumornet: tumornet}
