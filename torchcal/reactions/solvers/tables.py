"""Constants that follow the precision and the device of a calculation."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.modes import making_constants


class Tables:
    """Constants, made once in double precision and copied to each dtype and device that asks for them."""

    def __init__(self, *arrays: ArrayLike) -> None:
        self.arrays = [np.asarray(array) for array in arrays]
        self.copies: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def like(self, real: Tensor) -> list[Tensor]:
        if (key := (real.dtype, real.device)) not in self.copies:
            with making_constants():
                dtypes = {"c": real.dtype.to_complex(), "f": real.dtype, "i": torch.int64, "b": torch.bool}
                self.copies[key] = [
                    torch.tensor(np.ascontiguousarray(a), dtype=dtypes[a.dtype.kind], device=real.device)
                    for a in self.arrays
                ]
        return self.copies[key]
