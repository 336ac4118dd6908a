"""Gives NumPy its fastest products, so that timings beside it are fair. Import it before NumPy.

Some machines set these variables for old builds of OpenBLAS, and they can halve the speed of a current one.
"""

import os
import sys

if "numpy" not in sys.modules:  # OpenBLAS reads them as it loads
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def description() -> str:
    """Of the library and the kernel that NumPy's products run on."""
    import numpy as np
    from threadpoolctl import threadpool_info

    found = [library for library in threadpool_info() if library["user_api"] == "blas"]
    if not found:
        return f"NumPy {np.__version__}, on the system's BLAS"
    ours = next((library for library in found if "numpy" in library["filepath"]), found[0])
    kernel = f"the {ours['architecture']} kernel of " if ours.get("architecture") else ""
    return f"NumPy {np.__version__}, on {kernel}{ours['internal_api']} with {ours['num_threads']} threads"
