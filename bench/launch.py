"""Start a contender on its ranks."""

import os
import subprocess
import sys
from pathlib import Path


def launch(log: Path, ranks: int, module: str, *words: object, huge_pages: bool = True) -> bool:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    threads = str(max(1, (os.cpu_count() or 1) // ranks))
    defaults = {"OMP_NUM_THREADS": threads, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    defaults["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each run to the hub.
    environment = {**defaults, **os.environ, "THP_MEM_ALLOC_ENABLE": str(int(huge_pages))}
    with log.open("w") as file:
        ended = subprocess.run([*launcher, "-m", module, *map(str, words)], stdout=file, stderr=file, env=environment)
    if ended.returncode:
        print(f"{log.stem} failed: see {log}", flush=True)
    return not ended.returncode
