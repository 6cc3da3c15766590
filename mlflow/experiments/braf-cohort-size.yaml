title: BRAF on 20 to 100% of the training patients
model: braf
report: cohort_size
settings: {pretrained: "@tumornet", one_slide_per_patient: true}
tumornets:
  tumornet: {}
members:
  20-percent: {tumornet: tumornet, settings: {train_share: 0.2}}
  40-percent: {tumornet: tumornet, settings: {train_share: 0.4}}
  60-percent: {tumornet: tumornet, settings: {train_share: 0.6}}
  80-percent: {tumornet: tumornet, settings: {train_share: 0.8}}
  100-percent: {tumornet: tumornet, settings: {train_share: 1}}
