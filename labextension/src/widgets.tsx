/** The sidebar and the status bar's item, as Lumino widgets. */

import { ReactWidget } from '@jupyterlab/ui-components';
import type { Message } from '@lumino/messaging';
import * as React from 'react';

import { Panel, type Services } from './components/Panel';
import { StatusItem } from './components/StatusItem';
import { memoryIcon } from './icon';
import type { Monitor } from './monitor';

export const PANEL_ID = 'nbmem-panel';

export class Sidebar extends ReactWidget {
  constructor(
    private readonly monitor: Monitor,
    private readonly services: Services,
  ) {
    super();
    this.id = PANEL_ID;
    this.title.icon = memoryIcon;
    this.title.caption = 'Memory';
    this.node.tabIndex = -1;
    monitor.changed.connect(() => this.isVisible && this.update());
  }

  override processMessage(message: Message): void {
    super.processMessage(message);
    if (['after-show', 'after-hide', 'after-attach', 'after-detach'].includes(message.type)) {
      this.monitor.setPanelVisible(this.isVisible);
      this.update();
    }
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  render(): React.ReactElement {
    return <Panel monitor={this.monitor} services={this.services} isVisible={this.isVisible} />;
  }
}

export class StatusBarItem extends ReactWidget {
  constructor(
    private readonly monitor: Monitor,
    private readonly open: () => void,
  ) {
    super();
    monitor.changed.connect(() => this.update());
  }

  render(): React.ReactElement {
    return <StatusItem watch={this.monitor.active} onClick={this.open} />;
  }
}
