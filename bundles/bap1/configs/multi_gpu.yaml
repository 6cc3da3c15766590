# An overlay for torchrun. batch_size stays the batch of one optimiser step, and is shared among the ranks.
initialize:
- _target_: monai_apps.inference.ranks.join
train#trainer#network:
  _target_: torch.nn.parallel.DistributedDataParallel
  module: "@train#network"
+validate#handlers:
- _target_: monai_apps.training.handlers.ShareBatchNorm
region#trainer#network:
  _target_: torch.nn.parallel.DistributedDataParallel
  module: "@region#network"
