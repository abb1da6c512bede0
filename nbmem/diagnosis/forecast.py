"""The words for a cell that will run out of memory if it goes on."""

from collections.abc import Sequence

from nbmem.diagnosis.releases import release_remedies
from nbmem.model.findings import Finding
from nbmem.model.forecast import Forecast
from nbmem.model.holders import Growth
from nbmem.model.sizes import MIB, format_size


def will_run_out(forecast: Forecast, culprits: Sequence[Growth] | None = None) -> Finding:
    """Without `culprits`, the cell is still running."""
    pool = "RAM" if forecast.gpu is None else f"GPU {forecast.gpu}"
    rate, left = f"{format_size(forecast.rate)}/s", _roughly(forecast.seconds_left)
    if forecast.rate < MIB:
        rate = f"{format_size(forecast.rate * 60)}/min"
    evidence = (
        f"Its floor has risen steadily for {_roughly(forecast.seconds_rising)}. That is a leak, "
        "unless the cell is loading data and will stop in time."
    )
    if culprits is None:
        title = f"{pool} grows by {rate}; at this rate it is full in about {left}"
        return Finding("will-run-out", title, (evidence,))

    def share(growth: Growth) -> int:
        return growth.ram if forecast.gpu is None else growth.gpu

    grown = [growth.holder for growth in sorted(culprits, key=share)[-1:] if share(growth)]
    names = "".join(f": `{h.inside}`" if h.inside else f": {h.label}" for h in grown)
    title = f"{pool} grew by {rate}, and would have been full in about {left}{names}"
    return Finding("will-run-out", title, (evidence,), tuple(release_remedies(grown)))


def _roughly(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds) if seconds < 20 else round(seconds / 5) * 5)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
