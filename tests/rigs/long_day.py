"""The journal of a long day's work, written in a moment."""

import math
import time

from nbmem.journal import store
from nbmem.journal.writer import JournalWriter
from nbmem.model.cells import CellRecord, RamUse
from nbmem.model.life import Identity
from nbmem.model.readings import Ram, Status
from nbmem.model.sizes import GIB, MIB
from nbmem.system.backends import backend

SECONDS = 8 * 3600
RUNS = 5000
SPIKE = 9 * GIB
SPIKING_RUN = 1234


def write_long_day(folder, kernel_id, pid):
    """A sample each second and 5,000 runs of 50 cells, for a live process. One run spikes."""
    identity = Identity(pid, machine=backend.machine_id(), kernel_id=kernel_id)
    writer = JournalWriter(folder / store.new_path(identity).name, identity)
    writer.append(_entries(time.time() - SECONDS))
    return writer


def sample(used):
    return Status(Ram(used, 16 * GIB - used, 16 * GIB, workers=0, cache=GIB)).to_dict()


def _entries(start):
    count = 0
    for second in range(SECONDS):
        used = peak = round((2 + math.sin(second / 900)) * GIB)
        if count < (second + 1) * RUNS // SECONDS:
            count += 1
            peak = SPIKE if count == SPIKING_RUN else used + MIB
            ram = RamUse(used - MIB, used, peak, peak_exact=True)
            source = f"result_{count} = fit(model, batches[{count}])\n" * 4
            record = CellRecord(count, f"c{count % 50}", source, start + second, 1, "ok", ram, peak)
            yield "cell", start + second, record.to_dict()
        yield "sample", start + second, sample(peak)
