"""Where Fashion-MNIST is."""

import os
from pathlib import Path

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
