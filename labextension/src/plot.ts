/** One chart of the timeline: memory as steps, over a strip that marks each cell's run. */

import uPlot from 'uplot';

import type { StartedRun } from './wire';

export type Steps = [times: number[], sizes: (number | null)[]];

/** Where a steady rise meets the limit. */
export type Meeting = [time: number, size: number | null];

export interface Band extends StartedRun {
  ended: number;
  flags: string[];
}

export interface Pointing {
  time: number;
  band: Band | undefined;
}

// In CSS pixels.
const HEIGHT = 54;
const STRIP = 5;
const NARROWEST = 2;
const REACH = 6;

export class Plot {
  private readonly plot: uPlot;
  private readonly resizing: ResizeObserver;
  private bands: Band[] = [];
  private pointed: Band | undefined;

  constructor(
    private readonly host: HTMLElement,
    onPoint: (pointing: Pointing | null) => void,
  ) {
    const series: uPlot.Series = {
      stroke: () => this.colour('own'),
      fill: () => this.colour('area'),
      width: 1.5,
      paths: uPlot.paths.stepped?.({ align: 1 }),
      points: { show: false },
    };
    const trend: uPlot.Series = {
      stroke: () => this.colour('hidden'),
      width: 1.5,
      dash: [4, 3],
      points: { show: false },
    };
    const options: uPlot.Options = {
      width: host.clientWidth,
      height: HEIGHT,
      padding: [0, 0, STRIP + 2, 0],
      legend: { show: false },
      axes: [{ show: false }, { show: false }],
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { range: (_, __, highest) => [0, (highest || 1) * 1.06] } },
      series: [{}, series, trend],
      hooks: { drawClear: [plot => this.drawBands(plot)] },
    };
    this.plot = new uPlot(options, [[], [], []], host);
    host.onpointermove = event => onPoint(this.at(event.clientX));
    host.onpointerleave = () => onPoint(null);
    this.resizing = new ResizeObserver(() =>
      this.plot.setSize({ width: host.clientWidth, height: HEIGHT }),
    );
    this.resizing.observe(host);
  }

  show(steps: Steps, bands: Band[], pointed: Band | undefined, meeting?: Meeting): void {
    this.bands = bands.filter(band => band.ended >= (steps[0][0] ?? 0));
    this.pointed = pointed;
    const [times, sizes] = steps;
    const trend = sizes.map((size, index) => (meeting && index === sizes.length - 1 ? size : null));
    this.plot.setData(
      meeting
        ? [
            [...times, meeting[0]],
            [...sizes, null],
            [...trend, meeting[1]],
          ]
        : [times, sizes, trend],
    );
  }

  dispose(): void {
    this.resizing.disconnect();
    this.plot.destroy();
  }

  /** Most runs are narrower than a pixel, so the nearest within reach is meant. */
  private at(clientX: number): Pointing {
    const x = clientX - this.host.getBoundingClientRect().left;
    const time = this.plot.posToVal(x, 'x');
    let reach = this.plot.posToVal(x + REACH, 'x') - time;
    let nearest: Band | undefined;
    for (const band of this.bands) {
      const distance = Math.max(0, band.started - time, time - band.ended);
      if (distance <= reach) {
        [nearest, reach] = [band, distance];
      }
    }
    return { time, band: nearest };
  }

  private drawBands(plot: uPlot): void {
    const { ctx } = plot;
    const [scale, height] = [uPlot.pxRatio, ctx.canvas.height];
    const fill = (band: Band, top: number, colour: string): void => {
      const left = Math.round(plot.valToPos(band.started, 'x', true));
      const width = Math.round(plot.valToPos(band.ended, 'x', true)) - left - scale;
      ctx.fillStyle = colour;
      ctx.fillRect(left, top, Math.max(NARROWEST * scale, width), height - top);
    };
    const [plain, flagged] = [this.colour('others'), this.colour('hidden')];
    ctx.save(); // uPlot remembers the styles that it has set
    if (this.pointed) {
      fill(this.pointed, 0, this.colour('free'));
    }
    // Flagged runs last, so that their neighbours do not cover them.
    for (const band of [...this.bands].sort((a, b) => a.flags.length - b.flags.length)) {
      fill(band, height - STRIP * scale, band.flags.length ? flagged : plain);
    }
    ctx.restore();
  }

  private colour(role: string): string {
    return getComputedStyle(this.host).getPropertyValue(`--nbmem-${role}`);
  }
}
