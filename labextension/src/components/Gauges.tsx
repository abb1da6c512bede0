import * as React from 'react';

import { formatSize } from '../format';
import type { Gauge } from '../wire';

/** With more gauges than this, those of the GPUs that the kernel does not use have no legend. */
const FEW = 3;

export function Gauges({ gauges }: { gauges: Gauge[] }): React.ReactElement {
  return (
    <>
      {gauges.map(gauge => (
        <OneGauge key={gauge.label} {...gauge} hasLegend={gauges.length <= FEW || !!gauge.used} />
      ))}
    </>
  );
}

function OneGauge(props: Gauge & { hasLegend: boolean }): React.ReactElement {
  const { label, used, limit, note, slices, hasLegend } = props;
  return (
    <div className="nbmem-gauge">
      <div className="nbmem-line nbmem-gauge-head">
        <span>{label}</span>
        <span>{formatSize(used)}</span>
      </div>
      <div className="nbmem-line nbmem-note">
        <span title={note}>{note}</span>
        {limit !== null && <span>of {formatSize(limit)}</span>}
      </div>
      <div
        className="nbmem-bar"
        role="meter"
        aria-label={label}
        aria-valuemin={0}
        aria-valuemax={limit ?? undefined}
        aria-valuenow={used ?? undefined}
        aria-valuetext={`${formatSize(used)} of ${formatSize(limit)}`}
      >
        {slices.map(({ label, size, role }) => (
          <span
            key={label}
            data-role={role}
            style={{ flexGrow: size }}
            title={`${label}: ${formatSize(size)}`}
          />
        ))}
      </div>
      <dl className="nbmem-legend" hidden={!hasLegend}>
        {slices.map(({ label, size, role }) => (
          <div key={label}>
            <dt>
              <span className="nbmem-swatch" data-role={role} />
              {label}
            </dt>
            <dd>{formatSize(size)}</dd>
          </div>
        ))}
      </dl>
    </div>
  );
}
