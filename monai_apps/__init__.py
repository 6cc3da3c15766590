"""melapath: tumour detection and BAP1 and BRAF prediction on H&E slides of melanoma."""

import os
from pathlib import Path

# torch maps fresh memory for every large tensor. Without huge pages, the faults take a third of training on a CPU.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
