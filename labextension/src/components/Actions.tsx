import * as React from 'react';

import type { Errand } from '../errands';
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
  const isPending = errands.all.some(errand => errand.action === props.action && !errand.answer);
  return (
    <button
      className={props.isMain ? 'nbmem-button nbmem-main' : 'nbmem-button'}
      title={props.hint}
      aria-disabled={isPending} // `disabled` would drop the keyboard's focus
      onClick={event => event.detail < 2 && errands.start(props.action)}
    >
      {props.label}
    </button>
  );
}

interface OutcomeProps {
  watch: Watch;
  of: Action[];
  name?: string;
}

/** The course and the result of the user's latest actions, of these kinds. */
export function Outcome({ watch, of, name }: OutcomeProps): React.ReactElement {
  const errands = watch.errands.all.filter(
    errand => of.includes(errand.action) && (name ?? errand.name) === errand.name,
  );
  return (
    <div className="nbmem-outcome" role="status">
      {errands.map(errand => (
        <React.Fragment key={errand.action + errand.name}>{describe(watch, errand)}</React.Fragment>
      ))}
    </div>
  );
}

function describe({ errands, isBusy }: Watch, errand: Errand): React.ReactNode {
  if (errand.answer) {
    const { html, error } = errand.answer;
    const card = html && <Card html={html} onClose={() => errands.remove(errand)} />;
    return error ? <p className="nbmem-error">{error}</p> : card;
  }
  const doing = DOING[errand.action] ?? 'Measuring…';
  if (errand.isSent || !isBusy) {
    return <p className="nbmem-pending">{doing}</p>;
  }
  return (
    <p className="nbmem-pending">
      {doing} Waiting for the running cell to finish.{' '}
      <button className="nbmem-link" onClick={() => errands.remove(errand)}>
        Cancel
      </button>
    </p>
  );
}
