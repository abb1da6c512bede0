"""The speed of `%nbmem save` beside the disk's own, and the RAM that it needs.

python -m benchmarks.save
"""

from benchmarks.kernels import interleaved, kernel, print_table

RUNS = 3
MIB = 1 << 20

DATA = """
import os, numpy as np, pandas as pd, polars as pl, pyarrow as pa
n = 2**25
array = np.random.default_rng(0).random(n)
df, frame = pd.DataFrame({"a": array + 1}), pl.DataFrame({"a": array + 2})
table = pa.table({"a": array + 3})
"""
PLAIN_WRITE = """
with open("plain", "wb") as _file:
    for _ in range(4): _file.write(array)
    _file.flush(); os.fsync(_file.fileno())
del _file
"""
SAVE = "%nbmem save array df frame table --to saved"


def main() -> None:
    with kernel("%load_ext nbmem", DATA) as notebook:
        notebook.run(SAVE)
        ram = notebook.last_record()["ram"]
        plain, saving = interleaved([(notebook, PLAIN_WRITE), (notebook, SAVE)], RUNS)
    row = [f"{1024 / plain:.0f}", f"{1024 / saving:.0f}", (ram["peak"] - ram["before"]) // MIB]
    print_table(["Disk, MiB/s", "Save, MiB/s", "Extra RAM, MiB"], iter([row]))


if __name__ == "__main__":
    main()
