# An overlay: three models, so that every training patient also calibrates.
folds: 3
