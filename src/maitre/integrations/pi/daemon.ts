// A connection to maitre's lease socket. maitre's own Python finds the daemon, or starts it.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { createInterface } from "node:readline";
import { getAgentDir } from "@earendil-works/pi-coding-agent";

const ANSWER_WITHIN_MS = 10_000;

export interface Entry {
  sessionKey: string;
  role: string;
  group: string | null;
}

export interface Queue {
  queueKey: string;
  maxStreams: number | null;
  switches: number;
  holders: Entry[];
  waiting: (Entry & { position: number; waited_s: number })[];
}

export interface Route {
  queueKey: string | null;
  provider: string | null;
  warnAfterMs?: number;
}

interface About {
  url: string;
  keysRequired: boolean;
  failOpen: boolean;
  configError: string | null;
  blockingTools: string[];
}

interface Replies {
  hello: About;
  status: About & { queues: Queue[] };
  route: Route;
  acquire: { leaseTtlMs: number; idleYieldMs: number };
}

interface Started {
  socket: string;
  labels: { caller: string; parent?: string; role?: string; group?: string; priority?: string };
  run: string;
  key: string;
  notice: string | null;
}

/** The daemon cannot be used. `refuse`, if the config was read: whether it forbids going on without it. */
export class Unreachable extends Error {
  constructor(
    message: string,
    readonly refuse?: boolean,
  ) {
    super(message);
  }
}

export class Gone extends Unreachable {
  constructor() {
    super("The daemon has gone");
  }
}

export class Daemon {
  private pending: { op: string; resolve: (reply: never) => void; reject: (error: Error) => void }[] = [];

  /** The request is that of maitre/cli/pi_start.py. */
  static async start(request: object, parent: string | undefined, onClose: () => void): Promise<Daemon> {
    const python = JSON.parse(readFileSync(new URL("python.json", import.meta.url), "utf8"));
    const env = { ...process.env, MAITRE_PARENT: parent, PI_CODING_AGENT_DIR: getAgentDir() };
    const helper = spawn(python, ["-P", "-m", "maitre.cli.pi_start", JSON.stringify(request)], { env });
    try {
      const line = await new Promise<string>((resolve, reject) => {
        let said = "";
        const fail = (why: string) => reject(new Unreachable(`${why}; run \`maitre install pi\` again`));
        helper.stderr.on("data", (text) => (said += text));
        helper.on("error", (error) => fail(error.message));
        helper.on("close", () => fail(said.trim().split("\n").at(-1) || `${python} gave no answer`));
        createInterface(helper.stdout).once("line", resolve);
      });
      const started = JSON.parse(line);
      if (started.error) throw new Unreachable(started.error, started.refuse);
      const socket = connect(started.socket);
      await once(socket, "connect").catch((error) => Promise.reject(new Unreachable(error.message)));
      const daemon = new Daemon(socket, started, onClose);
      await daemon.greet();
      return daemon;
    } finally {
      helper.stdin.destroy();
    }
  }

  private constructor(
    private readonly socket: Socket,
    readonly started: Started,
    onClose: () => void,
  ) {
    createInterface(socket)
      .on("line", (line) => this.hear(JSON.parse(line)))
      .on("error", () => socket.destroy());
    socket.on("close", () => {
      onClose();
      this.fail(new Gone());
    });
  }

  /** Says who is here, and learns the present settings. */
  greet(): Promise<About> {
    const { key, run, labels } = this.started;
    return this.ask("hello", { key, run, caller: labels.caller, parent: labels.parent });
  }

  send(op: string, fields: object = {}): void {
    if (this.socket.writable) this.socket.write(`${JSON.stringify({ op, ...fields })}\n`);
  }

  ask<Op extends keyof Replies>(op: Op, fields: object = {}): Promise<Replies[Op]> {
    const silence = op === "acquire" ? undefined : setTimeout(() => this.close(), ANSWER_WITHIN_MS);
    return new Promise<Replies[Op]>((resolve, reject) => {
      if (this.socket.destroyed) return reject(new Gone());
      this.pending.push({ op: op === "acquire" ? "granted" : op, resolve, reject });
      this.socket.ref();
      this.send(op, fields);
    }).finally(() => clearTimeout(silence));
  }

  /** Gives up a lease, or the wait for it. */
  cancel(keys: object): void {
    this.pending = this.pending.filter((asked) => asked.op !== "granted");
    this.send("cancel", keys);
  }

  close(): void {
    this.socket.destroy();
  }

  private hear(reply: { op: string; reason: string }): void {
    if (reply.op === "error") this.fail(new Unreachable(reply.reason));
    const index = this.pending.findIndex((asked) => asked.op === reply.op);
    if (index >= 0) this.pending.splice(index, 1)[0].resolve(reply as never);
    if (!this.pending.length) this.socket.unref();
  }

  private fail(error: Error): void {
    for (const asked of this.pending.splice(0)) asked.reject(error);
  }
}
