"""A linear head with few outputs: one for a reward or a value, or one for each class."""

from torch import Tensor, nn


class ScalarHead(nn.Module):
    """It may share its parameters with the model's own score head."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows], or [rows, classes], in fp32."""
        return nn.functional.linear(hidden, self.weight, self.bias).float().squeeze(-1)
