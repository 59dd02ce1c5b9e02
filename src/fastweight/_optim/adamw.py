"""AdamW on torch's fused kernel."""

from fastweight._optim.named import (
    NamedOptimizer,
    NamedParameters,
    adamw_defaults,
    decay_groups,
    trainable,
)


class AdamW(NamedOptimizer):
    """Adam with bias correction and decoupled weight decay, keeping its state by parameter name.

    Parameters with fewer than two dimensions (norms and biases) are not decayed unless `decay_all`.
    """

    def __init__(
        self,
        parameters: NamedParameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        decay_all: bool = False,
    ) -> None:
        groups = decay_groups(trainable(parameters), decay_all)
        super().__init__(groups, adamw_defaults(lr, betas, eps, weight_decay))
