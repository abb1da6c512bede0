/** The two routes of nbmem's server extension. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import type { KernelRow, News } from './wire';

export type Failure = 'no-extension' | 'no-answer';

export class Server {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async news(kernelId: string, cursor: string): Promise<News | Failure> {
    const query = URLExt.objectToQueryString({ cursor });
    const news = await this.get<News>(`/${encodeURIComponent(kernelId)}${query}`);
    // A kernel that has just been shut down gives a 404 too.
    return news === 'no-extension' && Array.isArray(await this.kernels()) ? 'no-answer' : news;
  }

  async kernels(): Promise<KernelRow[] | Failure> {
    const reply = await this.get<{ kernels: KernelRow[] }>('');
    return typeof reply === 'string' ? reply : reply.kernels;
  }

  private async get<T>(rest: string): Promise<T | Failure> {
    const url = URLExt.join(this.settings.baseUrl, 'nbmem/v1/kernels') + rest;
    try {
      const response = await ServerConnection.makeRequest(url, {}, this.settings);
      if (response.ok) {
        return (await response.json()) as T;
      }
      return response.status === 404 ? 'no-extension' : 'no-answer';
    } catch {
      return 'no-answer';
    }
  }
}
