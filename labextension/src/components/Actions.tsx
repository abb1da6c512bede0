import * as React from 'react';

import type { Action } from '../requests';
import type { Watch } from '../watch';
import { Card } from './parts';

const DOING: Partial<Record<Action, string>> = {
  free: 'Freeing memory…',
  gc: 'Collecting garbage…',
  caches: 'Emptying caches…',
  delete: 'Deleting…',
  enable: 'Loading nbmem…',
};

export function Actions({ watch }: { watch: Watch }): React.ReactElement {
  return (
    <div className="nbmem-actions">
      <ActionButton
        watch={watch}
        action="free"
        label="Free memory"
        hint="Release cached outputs, old errors, garbage and caches. Your variables stay."
        isMain
      />
      <ActionButton watch={watch} action="gc" label="Collect garbage" hint="Only gc.collect()" />
      <ActionButton
        watch={watch}
        action="caches"
        label="Empty caches"
        hint="Only the allocators’ caches, such as torch.cuda.empty_cache()"
      />
      <Outcome watch={watch} of={['free', 'gc', 'caches', 'delete']} />
    </div>
  );
}

interface ActionButtonProps {
  watch: Watch;
  action: Action;
  label: string;
  hint: string;
  isMain?: boolean;
}

export function ActionButton(props: ActionButtonProps): React.ReactElement {
  const { errands } = props.watch;
  return (
    <button
      className={props.isMain ? 'nbmem-button nbmem-main' : 'nbmem-button'}
      title={props.hint}
      aria-disabled={errands.isPending} // `disabled` would drop the keyboard's focus
      onClick={() => errands.start(props.action)}
    >
      {props.label}
    </button>
  );
}

/** The course and the result of the user's last action, if it is one of these. */
export function Outcome({ watch, of }: { watch: Watch; of: Action[] }): React.ReactElement {
  return (
    <div className="nbmem-outcome" role="status">
      {describe(watch, of)}
    </div>
  );
}

function describe({ errands, record }: Watch, actions: Action[]): React.ReactNode {
  const errand = errands.current;
  if (!errand || !actions.includes(errand.action)) {
    return null;
  }
  if (errand.answer) {
    const { html, error } = errand.answer;
    const card = html && <Card html={html} onClose={() => errands.clear()} />;
    return error ? <p className="nbmem-error">{error}</p> : card;
  }
  if (errand.isSent && !record?.running) {
    return <p className="nbmem-pending">{DOING[errand.action] ?? 'Measuring…'}</p>;
  }
  return (
    <p className="nbmem-pending">
      Waiting for the running cell to finish.{' '}
      {!errand.isSent && (
        <button className="nbmem-link" onClick={() => errands.clear()}>
          Cancel
        </button>
      )}
    </p>
  );
}
