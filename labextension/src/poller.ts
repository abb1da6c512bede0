/** Repeats a job, never twice at once, and rests while the browser's tab is hidden. */
export class Poller {
  private timer = 0;
  private isWorking = false;
  private isWantedAgain = false;
  private isDisposed = false;

  /** `pause` gives the milliseconds until the next time, or null to rest until `wake`. */
  constructor(
    private readonly job: () => Promise<void>,
    private readonly pause: () => number | null,
  ) {
    document.addEventListener('visibilitychange', this.wake);
  }

  readonly wake = (): void => {
    window.clearTimeout(this.timer);
    if (this.isWorking) {
      this.isWantedAgain = true;
    } else if (!this.isDisposed && document.visibilityState !== 'hidden') {
      this.isWorking = true;
      void this.job().finally(() => this.schedule());
    }
  };

  dispose(): void {
    this.isDisposed = true;
    document.removeEventListener('visibilitychange', this.wake);
  }

  private schedule(): void {
    const pause = this.isWantedAgain ? 100 : this.pause();
    this.isWorking = this.isWantedAgain = false;
    if (pause !== null) {
      this.timer = window.setTimeout(this.wake, pause);
    }
  }
}
