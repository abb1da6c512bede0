/** Apply: makes a remedy's edit in its cell. It never runs the cell. */

import type { NotebookPanel } from '@jupyterlab/notebook';

import type { Edit } from './live';

/** Returns why it declined, or null once the edit is made. */
export function applyEdit(panel: NotebookPanel, edit: Edit): string | null {
  const notebook = panel.content;
  const index = notebook.widgets.findIndex(({ model }) =>
    edit.cell_id
      ? model.id === edit.cell_id
      : 'executionCount' in model && model.executionCount === edit.count,
  );
  const cell = notebook.widgets[index];
  if (!cell) {
    return `Cell ${edit.count} is no longer in this notebook.`;
  }
  const text = cell.model.sharedModel;
  const source = text.getSource();
  const start = source.indexOf(edit.replaces);
  if (source.trim() !== edit.source.trim() || start < 0) {
    return `Cell ${edit.count} has changed since it ran, so it was left alone.`;
  }
  if (cell.model.getMetadata('editable') === false) {
    return `Cell ${edit.count} is read-only.`;
  }
  text.updateSource(start, start + edit.replaces.length, edit.code);
  notebook.activeCellIndex = index;
  return null;
}
