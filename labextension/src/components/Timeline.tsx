import * as React from 'react';

import { formatSeconds, formatSize } from '../format';
import { type Band, type Meeting, Plot, type Pointing, type Steps } from '../plot';
import type { KernelRecord } from '../record';
import type { Watch } from '../watch';
import type { Forecast, Memory, Sample } from '../wire';
import { Choice, Section } from './parts';

const SPANS: [number, string][] = [
  [60, '1 min'],
  [600, '10 min'],
  [Infinity, 'All'],
];
const SHORTEST_SECONDS = 10;

export function Timeline(props: { watch: Watch; record: KernelRecord }): React.ReactElement {
  const { watch, record } = props;
  const [span, setSpan] = React.useState(600);
  const [pointing, setPointing] = React.useState<Pointing | null>(null);
  const { samples, runs, running, forecast } = record;
  // The kernel's clock may be ahead of the server's.
  const end = Math.max(record.now, samples[samples.length - 1]?.[0] ?? 0);
  const seconds = Math.max(SHORTEST_SECONDS, Math.min(span, end - (samples[0]?.[0] ?? end)));
  const bands: Band[] = running ? [...runs, { ...running, ended: end, flags: [] }] : runs;
  const memories: Memory[] = samples.some(([, , gpu]) => gpu) ? ['ram', 'gpu'] : ['ram'];
  const named = pointing ? pointing.band : running;
  return (
    <Section
      title="Timeline"
      tools={<Choice label="Time span" options={SPANS} value={span} onChange={setSpan} />}
    >
      {forecast && (
        <div className="nbmem-forecast" role="status">
          {forecast.title}
        </div>
      )}
      {memories.map(memory => (
        <Chart
          key={memory}
          memory={memory}
          steps={stepsBetween(samples, memory, end - seconds, end)}
          bands={bands}
          forecast={forecast}
          pointing={pointing}
          onPoint={setPointing}
          onChoose={band => watch.scrollTo(band.cell_id)}
        />
      ))}
      <div className="nbmem-line nbmem-caption">
        {named ? (
          <code>
            [{named.count ?? ' '}] {named.headline}
          </code>
        ) : (
          <span>{formatSeconds(seconds)} ago</span>
        )}
        <span>
          {pointing && pointing.time <= end
            ? `${formatSeconds(end - pointing.time)} ago`
            : forecast
              ? 'full'
              : running
                ? 'running'
                : 'now'}
        </span>
      </div>
    </Section>
  );
}

/** A sample is written when something moves, so each holds until the next. */
function stepsBetween(samples: Sample[], memory: Memory, start: number, end: number): Steps {
  const times = [start];
  const sizes: (number | null)[] = [null];
  for (const [time, ram, gpu] of samples) {
    if (time > start) {
      times.push(time);
    }
    sizes[times.length - 1] = memory === 'ram' ? ram : gpu;
  }
  return [
    [...times, end],
    [...sizes, sizes[sizes.length - 1] ?? null],
  ];
}

/** The other chart gets the same stretch of time, so that the two stay aligned. */
function meetingOf(forecast: Forecast, [times, sizes]: Steps, memory: Memory): Meeting {
  const now = times[times.length - 1] ?? 0;
  const seconds = Math.max(1, forecast.full_at - now);
  const size = (sizes[sizes.length - 1] ?? 0) + forecast.rate * seconds;
  return [now + seconds, forecast.memory === memory ? size : null];
}

interface ChartProps {
  memory: Memory;
  steps: Steps;
  bands: Band[];
  forecast: Forecast | null | undefined;
  pointing: Pointing | null;
  onPoint: (pointing: Pointing | null) => void;
  onChoose: (band: Band) => void;
}

function Chart(props: ChartProps): React.ReactElement {
  const { memory, steps, bands, forecast, pointing, onPoint, onChoose } = props;
  const host = React.useRef<HTMLDivElement>(null);
  const plot = React.useRef<Plot>();
  React.useEffect(() => {
    if (host.current) {
      const created = (plot.current = new Plot(host.current, onPoint));
      return () => created.dispose();
    }
  }, [onPoint]);
  const meeting = forecast ? meetingOf(forecast, steps, memory) : undefined;
  React.useEffect(() => plot.current?.show(steps, bands, pointing?.band, meeting));
  const [times, sizes] = steps;
  const name = memory.toUpperCase();
  const highest = `up to ${formatSize(Math.max(...sizes.map(size => size ?? 0)))}`;
  const pointed = pointing && sizes[times.filter(time => time <= pointing.time).length - 1];
  return (
    <div className="nbmem-chart" data-memory={memory}>
      <div className="nbmem-line nbmem-caption">
        <span>{name}</span>
        <span>{pointing ? formatSize(pointed ?? null) : highest}</span>
      </div>
      <div
        ref={host}
        role="img"
        aria-label={`Timeline of ${name}, ${highest}`}
        style={{ cursor: pointing?.band ? 'pointer' : undefined }}
        onClick={() => pointing?.band && onChoose(pointing.band)}
      />
    </div>
  );
}
