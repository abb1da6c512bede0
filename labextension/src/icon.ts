import { LabIcon } from '@jupyterlab/ui-components';

export const memoryIcon = new LabIcon({
  name: 'nbmem:memory',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd"
      d="M3 5h18a2 2 0 0 1 2 2v10h-2v3h-2v-3h-2v3h-2v-3h-2v3h-2v-3H9v3H7v-3H5v3H3v-3H1V7a2 2 0 0 1 2-2z
         M3 7v8h18V7z M5 9h4v4H5z M10 9h4v4h-4z M15 9h4v4h-4z"/>
  </svg>`,
});
