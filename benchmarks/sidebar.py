"""How live and how light the sidebar is, in real JupyterLab: `python -m benchmarks.sidebar`."""

import contextlib
import statistics
import tempfile

import psutil
from playwright.sync_api import expect, sync_playwright

from nbmem.model.sizes import MIB
from tests.rigs import long_day
from tests.rigs.jupyter import Jupyter
from tests.rigs.lab import EXPOSE_APP, Lab, launch_chromium, new_page

ROUNDS = 5
RISE = "block = b'x' * (700 << 20); risen = time.time(); ctypes.PyDLL(None).sleep(2)"
OPEN_PANEL = """async () => {
    const start = performance.now();
    const until = async text => {
        do await new Promise(requestAnimationFrame);
        while (!document.getElementById('nbmem-panel').innerText.includes(text));
        return (performance.now() - start) / 1000;
    };
    jupyterapp.shell.activateById('nbmem-panel');
    const opened = await until('result_5000');
    document.querySelector('[aria-label="Time span"] :last-child').click();
    return [opened, await until('8.0 h ago')];
}"""


def gauge_delay(lab: Lab, before: int) -> float:
    """From the end of the allocation to the gauge, with the GIL held all the while."""
    lab.wait_for_reading(below=before + 100 * MIB)
    lab.run(1, wait=False)
    seen = lab.wait_for_reading(above=before + 690 * MIB)
    delay = seen - float(lab.evaluate("risen"))
    lab.run(2)
    return delay


def opening_times(lab: Lab, name: str) -> list[float]:
    """Until the panel is drawn, and until all its history is. The server has not read it before."""
    lab.close_notebooks()
    lab.open(name, [""])
    expect(lab.panel).to_contain_text("not loaded")
    lab.tab.click()
    lab.page.wait_for_timeout(3000)
    pid = lab.server.kernel_process(lab.kernel_id).pid
    long_day.write_long_day(lab.server.journals, lab.kernel_id, pid).close()
    return lab.page.evaluate(OPEN_PANEL)


def report_polls(lab: Lab) -> None:
    server, route = lab.server, f"nbmem/v1/kernels/{lab.kernel_id}"
    later = f"{route}?cursor={server.get(route)['cursor']}"
    print(f"whole history: {len(server.request(route).body):,} bytes")
    print(f"poll with no news: {len(server.request(later).body)} bytes")
    process = psutil.Process(server.process.pid)
    process.cpu_percent()
    lab.page.wait_for_timeout(10_000)
    print(f"server, with the panel open and the kernel idle: {process.cpu_percent()}% of a core")


def report(what: str, seconds: list[float]) -> None:
    print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        contextlib.closing(Jupyter(folder, "jupyterlab", *EXPOSE_APP)) as server,
    ):
        lab = Lab(new_page(launch_chromium(playwright)), server)
        lab.visit()
        lab.show_panel()
        lab.open_tracked("rise.ipynb", [RISE, "del block"])
        before = lab.reading()
        report("gauge after a rise", [gauge_delay(lab, before) for _ in range(ROUNDS)])
        times = [opening_times(lab, f"{i}.ipynb") for i in range(ROUNDS)]
        report("opening a long day", [opened for opened, _ in times])
        report("all of its history", [whole for _, whole in times])
        report_polls(lab)


if __name__ == "__main__":
    main()
