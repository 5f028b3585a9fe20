// Pointing pi's queued providers at the gateway, and back again.

import type { ExtensionAPI, ExtensionContext, ProviderConfig } from "@earendil-works/pi-coding-agent";
import type { Daemon, Route } from "./daemon.ts";

type Model = NonNullable<ExtensionContext["model"]>;

// The APIs that the gateway forwards, and how their base URLs end.
const ENDINGS: Record<string, string | undefined> = {
  "openai-completions": "/v1",
  "openai-responses": "/v1",
  "anthropic-messages": "",
};

export class Routes {
  private readonly ours = new Map<string, ProviderConfig>();

  constructor(private readonly pi: ExtensionAPI) {}

  /**
   * Reroutes what is queued now, and returns the present model's route.
   * Labels go in the URL, so they reach every call to these providers, and none to any other.
   */
  async apply(ctx: ExtensionContext, daemon: Daemon, url: string, labels: object): Promise<Route | undefined> {
    const registry = ctx.modelRegistry;
    this.restore(ctx);
    const foreign = registry.getRegisteredProviderIds();
    const models = registry.getAvailable().filter((model) => model.baseUrl && !foreign.includes(model.provider));
    const key = (model: Model) => `${model.provider} ${model.baseUrl}`;
    const routes = new Map<string, Route>();
    for (const model of new Map(models.map((model) => [key(model), model])).values()) {
      routes.set(key(model), await daemon.ask("route", { provider: model.provider, url: model.baseUrl }));
    }
    const present = ctx.model && routes.get(key(ctx.model));

    const rerouted = (model: Model): Model => {
      const [provider, ending] = [routes.get(key(model))?.provider, ENDINGS[model.api]];
      // A key that maitre holds would replace a subscription's login, and be billed.
      if (!provider || ending === undefined || registry.isUsingOAuth(model)) return model;
      const pairs = Object.entries({ ...labels, provider });
      const path = pairs.map(([name, text]) => `${name}=${encodeURIComponent(text)}`).join(",");
      return { ...model, baseUrl: `${url}/with/${path}${ending}` };
    };
    for (const name of new Set(models.map((model) => model.provider))) {
      const before = models.filter((model) => model.provider === name);
      const after = before.map(rerouted);
      if (after.every((model, index) => model === before[index])) continue;
      const { baseUrl } = after[0];
      const config = after.every((model) => model.baseUrl === baseUrl) ? { baseUrl } : { models: after };
      this.pi.registerProvider(name, config);
      this.ours.set(name, config);
    }
    return present;
  }

  /** pi merges registrations, so what another extension has added since is put back. */
  restore(ctx: ExtensionContext): void {
    for (const [name, ours] of this.ours) {
      const merged = ctx.modelRegistry.getRegisteredProviderConfig(name);
      if (!merged) continue;
      const theirs = Object.entries(merged).filter(([field, value]) => value !== ours[field as keyof ProviderConfig]);
      this.pi.unregisterProvider(name);
      if (theirs.length) this.pi.registerProvider(name, Object.fromEntries(theirs));
    }
    this.ours.clear();
  }
}
