"""The groups for a CPU. Some measure the examples' models, so those can be imported."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
