/** The user's one action at a time, from the click to its result. */

import type { ISessionContext } from '@jupyterlab/apputils';

import { type Action, type Answer, ask } from './requests';

export interface Errand {
  action: Action;
  name: string;
  /** Until it is sent, it can be called off. */
  isSent: boolean;
  answer?: Answer;
  answeredAt?: number;
}

export class Errands {
  current: Errand | null = null;

  constructor(
    private readonly session: ISessionContext,
    private readonly onChange: () => void,
  ) {
    session.statusChanged.connect((_, status) => {
      if (status === 'idle') {
        this.send();
      } else if (status.endsWith('restarting') || status === 'dead') {
        this.clear();
      }
    });
    session.kernelChanged.connect(() => this.clear());
  }

  get isPending(): boolean {
    return this.current !== null && !this.current.answer;
  }

  start(action: Action, name = ''): void {
    if (!this.isPending) {
      this.set({ action, name, isSent: false });
      this.send();
    }
  }

  clear(): void {
    this.set(null);
  }

  private send(): void {
    const kernel = this.session.session?.kernel;
    if (!kernel || kernel.status === 'busy' || !this.current || this.current.isSent) {
      return;
    }
    const sent = { ...this.current, isSent: true };
    this.set(sent);
    void ask(kernel, sent.action, sent.name).then(answer => {
      if (this.current === sent) {
        this.set({ ...sent, answer, answeredAt: Date.now() });
      }
    });
  }

  private set(errand: Errand | null): void {
    this.current = errand;
    this.onChange();
  }
}
