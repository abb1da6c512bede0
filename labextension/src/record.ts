/** All that is known of one kernel: the server's news, added up. */

import type { News, Notice, Run, Sample } from './wire';

export interface KernelRecord extends News {
  samples: Sample[];
  runs: Run[];
}

/** Past this many samples and runs, the server is asked afresh, and thins them. */
const MOST_KEPT = 6000;

export function withNews(record: KernelRecord | null, news: News): KernelRecord {
  const earlier = news.whole ? null : record;
  const samples = appended(earlier?.samples, news.samples);
  const runs = appended(earlier?.runs, news.runs);
  const cursor = samples.length + runs.length > MOST_KEPT ? '' : news.cursor;
  return { ...earlier, ...news, samples, runs, cursor };
}

function appended<T>(earlier: T[] = [], later?: T[]): T[] {
  return later ? earlier.concat(later) : earlier;
}

/** The guard's warning holds until a later cell starts. */
export function currentWarning({ warning, running, runs }: KernelRecord): Notice | undefined {
  const latest = running ?? runs[runs.length - 1];
  return warning && warning.time >= (latest?.started ?? 0) ? warning : undefined;
}
