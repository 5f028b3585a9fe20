// maitre's extension for pi: a run holds a lease, and its calls pass the gateway.

import type { ExtensionAPI, ExtensionContext } from "@earendil-works/pi-coding-agent";
import { Daemon, type Entry, Gone, type Queue, Unreachable } from "./daemon.ts";
import { Routes } from "./routes.ts";

const LOOK_EVERY_MS = 500;
const ROLES = new Map([
  ["promote", "parent"],
  ["demote", "child"],
]);
const shared = globalThis as { maitreStarted?: boolean }; // outlasts a reload of this module

export default function (pi: ExtensionAPI) {
  const routes = new Routes(pi);
  const blockers = new Set<string>(); // running tools and dialogs during which the lease counts as idle
  let connecting: Promise<Daemon> | undefined;
  let preparing: Promise<unknown> | undefined;
  let lease: { daemon: Daemon; keys: { queueKey: string; sessionKey: string } } | undefined;
  let renewing: NodeJS.Timeout | undefined;
  let blockingTools: string[] = [];
  let role: string | undefined; // as set by /queue
  let lastProblem: string | null = null;
  let outerParent: string | undefined;
  let mustQueue = false;
  let unqueued = false; // this run goes without the daemon; the next one tries again
  let ended = false;

  function say(ctx: ExtensionContext, text: string, level: "info" | "warning" | "error" = "info") {
    const safe = text.replace(/[^\P{Cc}\n]/gu, "?");
    if (ctx.hasUI) ctx.ui.notify(safe, level);
    else console.error(safe);
  }

  /** A problem is told once, for as long as it lasts. */
  function report(ctx: ExtensionContext, problem: string | null) {
    if (problem && problem !== lastProblem) say(ctx, `maitre: ${problem}`, "warning");
    lastProblem = problem;
  }

  function connect(ctx: ExtensionContext): Promise<Daemon> {
    connecting ??= (async () => {
      const [foreign, model] = [ctx.modelRegistry.getRegisteredProviderIds(), ctx.model];
      const request = { starter: !shared.maitreStarted, foreign, provider: model?.provider, url: model?.baseUrl };
      const daemon = await Daemon.start(request, outerParent, () => {
        connecting = undefined;
        if (!ended) routes.restore(ctx);
      });
      shared.maitreStarted = true;
      if (ended) daemon.close();
      else if (daemon.started.notice) say(ctx, `maitre: ${daemon.started.notice}`);
      return daemon;
    })().catch((error) => {
      connecting = undefined;
      throw error;
    });
    return connecting;
  }

  /** Follows the config as it is now. */
  async function prepare(ctx: ExtensionContext) {
    const daemon = await connect(ctx);
    const about = await daemon.greet();
    const { labels, run, key } = daemon.started;
    const session = ctx.sessionManager.getSessionId();
    blockingTools = about.blockingTools;
    report(ctx, about.configError && `The config on disk is not in use: ${about.configError}`);
    if (role) daemon.send("role", { sessionKey: session, role });
    const inUrl = { ...labels, session, parent: run, ...(about.keysRequired && { key }) };
    const route = await routes.apply(ctx, daemon, about.url, inUrl);
    mustQueue = !about.failOpen && Boolean(route?.queueKey);
    return { daemon, session, route };
  }

  /** Waits for the slot. While the lease is still held, that takes no time. */
  async function acquire(ctx: ExtensionContext, signal: AbortSignal | undefined) {
    await preparing;
    const { daemon, session, route } = await prepare(ctx);
    if (signal?.aborted) return;
    if (lease?.daemon !== daemon || lease.keys.queueKey !== route?.queueKey) release();
    if (!route?.queueKey) return;
    const { keys } = (lease = { daemon, keys: { queueKey: route.queueKey, sessionKey: session } });
    let warnAfterMs = route.warnAfterMs ?? Infinity;
    const watching = setInterval(async () => {
      const status = await daemon.ask("status").catch(() => undefined); // `acquire` fails too, and tells why
      const queue = status?.queues.find((each) => each.queueKey === keys.queueKey);
      const own = queue?.waiting.find((each) => each.sessionKey === session);
      if (!queue || !own || lease?.keys !== keys) return;
      const place = `queued for ${queue.queueKey}, ${own.position} of ${queue.waiting.length} in line`;
      ctx.ui.setStatus("maitre", `${place}, ${Math.round(own.waited_s)} s`);
      if (own.role === "parent" && own.waited_s * 1000 >= warnAfterMs) {
        warnAfterMs = Infinity;
        say(ctx, `maitre: still ${place}, behind ${queue.holders.map(who).join(", ")}`, "warning");
      }
    }, LOOK_EVERY_MS);
    try {
      const asked = daemon.ask("acquire", { ...daemon.started.labels, ...keys, activity: true });
      const granted = await unless(signal, asked);
      if (!granted) return;
      const every = Math.min(LOOK_EVERY_MS, granted.leaseTtlMs / 3, (granted.idleYieldMs || Infinity) / 3);
      clearInterval(renewing);
      renewing = setInterval(() => daemon.send("renew", blockers.size ? {} : keys), every).unref();
    } finally {
      clearInterval(watching);
      if (!ended) ctx.ui.setStatus("maitre", undefined);
    }
  }

  function release() {
    clearInterval(renewing);
    lease?.daemon.cancel(lease.keys);
    lease = undefined;
  }

  function doWithout(ctx: ExtensionContext, error: unknown) {
    if (ended) return;
    if (!(error instanceof Unreachable)) throw error;
    release();
    routes.restore(ctx);
    if (!error.refuse) report(ctx, `${error.message}. Calls go ahead unqueued`);
  }

  pi.on("session_start", (_, ctx) => {
    outerParent = process.env.MAITRE_PARENT;
    process.env.MAITRE_PARENT = ctx.sessionManager.getSessionId(); // so the lease yields to whatever pi starts
    preparing = prepare(ctx).catch((error) => doWithout(ctx, error));
  });

  pi.on("turn_start", async (_, ctx) => {
    if (unqueued) return;
    const { signal } = ctx;
    const again = (error: unknown) => (error instanceof Gone && !ended ? acquire(ctx, signal) : Promise.reject(error));
    try {
      await unless(signal, acquire(ctx, signal).catch(again));
    } catch (error) {
      if (error instanceof Unreachable && (error.refuse ?? mustQueue) && !ended) {
        say(ctx, `maitre: ${error.message}. fail_open is off, so no call is made`, "error");
        return ctx.abort();
      }
      unqueued = true;
      doWithout(ctx, error);
    }
  });

  pi.on("agent_settled", () => {
    release();
    blockers.clear();
    unqueued = false;
  });

  pi.on("tool_execution_start", ({ toolName, toolCallId }) => {
    if (blockingTools.includes(toolName)) blockers.add(toolCallId);
  });
  pi.on("tool_execution_end", ({ toolCallId }) => void blockers.delete(toolCallId));
  pi.on("ui_prompt_start", () => void blockers.add("dialog"));
  pi.on("ui_prompt_end", () => void blockers.delete("dialog"));

  pi.on("session_shutdown", (_, ctx) => {
    ended = true;
    release();
    routes.restore(ctx);
    connecting?.then((daemon) => daemon.close()).catch(() => {}); // one that failed has nothing to close
    if (outerParent === undefined) delete process.env.MAITRE_PARENT;
    else process.env.MAITRE_PARENT = outerParent;
  });

  pi.registerCommand("queue", {
    description: "Show maitre's queues, or promote or demote this session",
    getArgumentCompletions: (typed) =>
      [...ROLES.keys()].filter((value) => value.startsWith(typed)).map((value) => ({ value, label: value })),
    handler: async (argument, ctx) => {
      const [wanted, session] = [ROLES.get(argument.trim()), ctx.sessionManager.getSessionId()];
      if (argument.trim() && !wanted) return say(ctx, "Use /queue, /queue promote or /queue demote", "error");
      try {
        const daemon = await connect(ctx);
        if (wanted) daemon.send("role", { sessionKey: session, role: (role = wanted) });
        const { queues, configError } = await daemon.ask("status");
        if (wanted) return say(ctx, `maitre: this session now waits as a ${wanted}`);
        const lines = queues.flatMap((queue) => describe(queue, session));
        if (configError) lines.unshift(`The config on disk is not in use: ${configError}`);
        say(ctx, lines.join("\n") || "maitre: there are no queues");
      } catch (error) {
        if (!(error instanceof Unreachable)) throw error;
        say(ctx, `maitre: ${error.message}`, "error");
      }
    },
  });
}

/** The work's result, or nothing as soon as the user interrupts. */
function unless<T>(signal: AbortSignal | undefined, work: Promise<T>): Promise<T | undefined> {
  return new Promise((resolve, reject) => {
    const stop = () => resolve(undefined);
    if (signal?.aborted) stop();
    signal?.addEventListener("abort", stop);
    work.then(resolve, reject).finally(() => signal?.removeEventListener("abort", stop));
  });
}

function who({ sessionKey, role, group }: Entry): string {
  return `${sessionKey} (${group ? `${role}, ${group}` : role})`;
}

function describe({ queueKey, maxStreams, switches, holders, waiting }: Queue, session: string): string[] {
  const line = (state: string, entry: Entry) =>
    `  ${state} ${who(entry)}${entry.sessionKey === session ? " ← this session" : ""}`;
  const parents = waiting.filter((entry) => entry.role === "parent").length;
  const slots = `${holders.length} of ${maxStreams ?? "unlimited"} slots in use`;
  return [
    `${queueKey}: ${slots}, waiting: ${parents} parent and ${waiting.length - parents} child, switches: ${switches}`,
    ...holders.map((entry) => line("holds", entry)),
    ...waiting.map((entry) => line(`#${entry.position}`, entry)),
  ];
}
