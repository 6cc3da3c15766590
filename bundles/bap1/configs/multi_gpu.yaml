# >>> shared/multi_gpu.yaml.j2
# An overlay for torchrun. batch_size stays the batch of one optimiser step, and is shared among the ranks.
initialize:
- _target_: monai_apps.training.join_ranks
train#trainer#network:
  _target_: torch.nn.parallel.DistributedDataParallel
  module: "@train#network"
+validate#handlers:
- _target_: monai_apps.training.ShareBatchNorm
# <<<
unet#trainer#network:
  _target_: torch.nn.parallel.DistributedDataParallel
  module: "@unet#network"
