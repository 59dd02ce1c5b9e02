import torch


def rule_inputs(is_mlp, batch, length, heads, size, span, reset_share):
    """With a state in the middle of a mini-batch. The inner steps are small enough to be stable."""
    count = (2 * size + 1) * 4 * size + size if is_mlp else (size + 1) * size
    return [
        *(torch.randn(batch, length, heads, size) for _ in "qkv"),
        torch.rand(batch, length, heads) * 0.1 / size,
        0.5 / torch.arange(1, span + 1) + 0.05 * torch.rand(span),
        1 + 0.1 * torch.randn(heads, size),
        0.1 * torch.randn(heads, size),
        0.5 * torch.randn(heads, count),
        torch.rand(batch, length) < reset_share,
        0.5 * torch.randn(batch, heads, count),
        0.05 * torch.randn(batch, heads, count),
        torch.randint(span, (batch,)),
    ]
