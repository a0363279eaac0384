"""Type aliases for the NumPy arrays that several layers share."""

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
