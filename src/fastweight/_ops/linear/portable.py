"""A linear layer in plain PyTorch."""

import torch.nn.functional as F

linear = F.linear
