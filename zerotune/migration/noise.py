"""The random numbers with which the first two releases sampled, so that their runs resume to the same completions."""

import numpy as np
import torch
from torch import Tensor


class HostNoise:
    """An `inference.drawing.Noise` with a NumPy stream for each seed. A completion's tokens must come in order."""

    def __init__(self) -> None:
        self.streams: dict[int, np.random.RandomState] = {}

    def __call__(self, seeds: Tensor, indices: Tensor, count: int) -> Tensor:
        """The next numbers of each row's stream."""
        rows = []
        for seed, index in zip(seeds.tolist(), indices.tolist(), strict=True):
            if not index:
                # RandomState takes a 64-bit seed only as two 32-bit words.
                self.streams[seed] = np.random.RandomState(divmod(seed % (1 << 64), 1 << 32))
            rows.append(self.streams[seed].gumbel(size=(2, count)))
        return torch.from_numpy(np.stack(rows)).to(seeds.device, torch.float32)
