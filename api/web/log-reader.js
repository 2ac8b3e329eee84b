// Reads the output of one attempt from its nodes, and keeps the end of it.

import { noAnswer, path, send } from "./service.js";

export const MAX_KEPT_CHARS = 200_000;
/** A little over the time after which the service ends a stream. */
const DEADLINE_MS = 65_000;

export class LogReader {
  /** Whether older output has been dropped. */
  isTruncated = false;
  /** Whether the attempt has ended, and all its output has been read. */
  isComplete = false;
  /** Whether the output has been read to its present end at least once. */
  hasCaughtUp = false;
  /** When the request that is on its way was sent; null if none is. */
  readingSince = null;
  error = null;

  #lines = "";
  /** By node name: its `offset`, its `decoder`, its `openLine`, and a `note` if its log is missing. */
  #nodes = new Map();
  #stop = new AbortController();

  constructor(job, attempt) {
    this.job = job;
    this.attempt = attempt;
  }

  get text() {
    const nodes = [...this.#nodes.values()];
    const ends = nodes.flatMap(({ openLine, note }) => [openLine, note]);
    return this.#lines + ends.filter(Boolean).join("\n");
  }

  stop() {
    this.#stop.abort();
  }

  /**
   * Reads what is new, and calls `onProgress` as it arrives. It does not ask the service to follow
   * the log, since that would hold one of the browser's few connections.
   */
  async read({ nodes, ended }, onProgress) {
    if (this.isComplete || this.readingSince !== null) return;
    this.readingSince = performance.now();
    try {
      let finishedNodes = 0;
      for await (const event of this.#events()) {
        this.#take(event);
        if (event.batch.finished) finishedNodes += 1;
        onProgress();
      }
      const isAtEnd = finishedNodes >= nodes.length;
      this.hasCaughtUp ||= isAtEnd;
      this.isComplete = isAtEnd && ended !== null;
      this.error = null;
    } catch (error) {
      this.error = error.status === undefined ? noAnswer() : error;
    }
    this.readingSince = null;
    onProgress();
  }

  /** The reply has one event on each line. */
  async *#events() {
    const offsets = Object.fromEntries([...this.#nodes].map(([name, { offset }]) => [name, offset]));
    const signal = AbortSignal.any([this.#stop.signal, AbortSignal.timeout(DEADLINE_MS)]);
    const response = await send("POST", path`jobs/${this.job}/output`, { attempt: this.attempt, offsets }, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unparsed = "";
    while (true) {
      const { done, value } = await reader.read();
      if (done) return;
      const lines = (unparsed + value).split("\n");
      unparsed = lines.pop();
      for (const line of lines) yield JSON.parse(line);
    }
  }

  #take({ node: name, batch }) {
    if (!this.#nodes.has(name)) this.#nodes.set(name, { decoder: new TextDecoder(), openLine: "" });
    const node = this.#nodes.get(name);
    const chunks = batch.chunks.map((chunk) => fromBase64(chunk.base64));
    node.offset = batch.next_offset;
    // The service sends its note on a missing log with every reply, so the note replaces the last one.
    node.note = null;
    for (const bytes of chunks) {
      if (batch.missing) node.note = new TextDecoder().decode(bytes);
      else this.#append(node, node.decoder.decode(bytes, { stream: true }));
    }
  }

  /** Only whole lines are merged, so that the nodes' lines do not run into each other. */
  #append(node, text) {
    const pending = node.openLine + text;
    const end = pending.lastIndexOf("\n") + 1;
    this.#lines = this.#endOf(this.#lines + pending.slice(0, end));
    node.openLine = this.#endOf(pending.slice(end));
  }

  #endOf(text) {
    if (text.length <= MAX_KEPT_CHARS) return text;
    this.isTruncated = true;
    const end = text.slice(-MAX_KEPT_CHARS);
    return end.slice(end.indexOf("\n") + 1) || end;
  }
}

function fromBase64(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}
