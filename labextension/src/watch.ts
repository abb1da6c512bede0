/** One open notebook, and what is known of its kernel. */

import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel, KernelSpec } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Errands } from './errands';
import { currentWarning, type KernelRecord, withNews } from './record';
import { ask } from './requests';
import type { Failure, Server } from './server';
import type { Death, News, Notice } from './wire';

export type Condition =
  News['state'] | Failure | 'no-kernel' | 'not-python' | 'connecting' | 'missing' | 'no-journal';

/** How long after a successful Enable its journal must have reached the server. */
const JOURNAL_MS = 8000;
/** One restart may be announced twice. */
const RESTART_SECONDS = 1;

export class Watch {
  /** Something happened in the kernel, so the journal will have news. */
  readonly stirred = new Signal<this, void>(this);
  readonly errands: Errands;
  record: KernelRecord | null = null;
  failure: Failure | null = null;
  /** The server's clock less the browser's, in seconds. */
  private skew = 0;
  /** When the present kernel process was started, and the one before it, by the browser's clock. */
  private starts = [0, Date.now() / 1000];

  constructor(
    readonly panel: NotebookPanel,
    private readonly server: Server,
    private readonly specs: KernelSpec.IManager,
  ) {
    const session = panel.sessionContext;
    const stir = (): void => this.stirred.emit();
    this.errands = new Errands(session, () => this.isBusy, stir);
    session.statusChanged.connect((_, status) => {
      const now = Date.now() / 1000;
      const [, latest = 0] = this.starts;
      if (status.endsWith('restarting') && now > latest + RESTART_SECONDS) {
        this.starts = [latest, now];
      }
      stir();
    });
    session.propertyChanged.connect(stir);
    session.kernelChanged.connect(() => {
      this.record = this.failure = null;
      stir();
    });
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.panel.sessionContext.session?.kernel ?? null;
  }

  get isPython(): boolean {
    const language = this.specs.specs?.kernelspecs[this.kernel?.name ?? '']?.language;
    return this.kernel !== null && /^python/i.test(language ?? 'python');
  }

  get isBusy(): boolean {
    return this.kernel?.status === 'busy' || Boolean(this.record?.running);
  }

  get condition(): Condition {
    if (!this.isPython) {
      return this.kernel ? 'not-python' : 'no-kernel';
    }
    const state = this.failure ?? this.record?.state ?? 'connecting';
    const { action, answer, answeredAt = 0 } = this.errands.latest ?? {};
    if (state !== 'not-loaded' || action !== 'enable' || !answer) {
      return state;
    }
    if (answer.error) {
      return answer.isMissing ? 'missing' : state;
    }
    return Date.now() > answeredAt + JOURNAL_MS ? 'no-journal' : 'connecting';
  }

  get death(): Death | undefined {
    // A kernel that never loaded nbmem leaves no account, and an older death is not its own.
    const death = this.record?.death;
    const [previous = 0] = this.starts;
    return death && death.time - this.skew > previous ? this.undismissed(death) : undefined;
  }

  get warning(): Notice | undefined {
    return this.undismissed(this.record ? currentWarning(this.record) : undefined);
  }

  async poll(): Promise<void> {
    const kernel = this.kernel;
    if (kernel && this.isPython) {
      const news = await this.server.news(kernel.id, this.record?.cursor ?? '');
      if (this.kernel === kernel) {
        this.failure = typeof news === 'string' ? news : null;
        this.record = typeof news === 'string' ? this.record : withNews(this.record, news);
        this.skew = this.record?.now && !this.failure ? this.record.now - Date.now() / 1000 : 0;
      }
    }
    if (this.condition === 'tracking' && this.errands.latest?.action === 'enable') {
      this.errands.remove(this.errands.latest);
    }
  }

  /** Load nbmem, or measure holders, without a word to the user. */
  askQuietly(action: 'load' | 'top'): void {
    if (this.kernel && this.isPython) {
      void ask(this.kernel, action);
    }
  }

  dismiss(notice: Notice): void {
    window.sessionStorage.setItem(dismissal(notice), 'yes');
    this.stirred.emit();
  }

  hasCell(id: string | null): boolean {
    return this.cellIndex(id) >= 0;
  }

  scrollTo(id: string | null): void {
    const notebook = this.panel.content;
    const index = this.cellIndex(id);
    if (index >= 0) {
      notebook.deselectAll();
      notebook.activeCellIndex = index;
      void notebook.scrollToItem(index, 'smart');
    }
  }

  private cellIndex(id: string | null): number {
    return this.panel.content.widgets.findIndex(cell => cell.model.id === id);
  }

  private undismissed<T extends Notice>(notice: T | undefined): T | undefined {
    return notice && !window.sessionStorage.getItem(dismissal(notice)) ? notice : undefined;
  }
}

function dismissal(notice: Notice): string {
  return `nbmem:dismissed:${notice.time}`;
}
