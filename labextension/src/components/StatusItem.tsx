import * as React from 'react';

import { formatSize } from '../format';
import type { Watch } from '../watch';

interface Props {
  watch: Watch | null;
  onClick: () => void;
}

export function StatusItem({ watch, onClick }: Props): React.ReactNode {
  const notice = watch?.warning ?? watch?.death;
  const gauges = watch?.condition === 'tracking' ? (watch.record?.gauges ?? []) : [];
  const text = gauges
    .filter(gauge => gauge.used)
    .map(gauge => `${gauge.label} ${formatSize(gauge.used)}`)
    .join(' · ');
  return (
    (text || notice) && (
      <button className="nbmem-status" title={notice?.title ?? 'Show memory'} onClick={onClick}>
        {notice && <span className="nbmem-flag" />}
        {text || 'The kernel died'}
      </button>
    )
  );
}
