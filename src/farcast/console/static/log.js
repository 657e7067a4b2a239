// A window onto a log of any length: it opens at the end and follows, moves both ways, and searches on the node.

import { call } from "./api.js";
import { element } from "./elements.js";
import { Terminal, withoutControls } from "./terminal.js";

const MOST_LINES = 5000;
const PAGE = 65536;

const root = document.getElementById("log");
const [form, screen, lines, earlier, later, note] = ["form", ".screen", ".lines", ".earlier", ".later", ".note"].map(
  (name) => root.querySelector(name),
);
let view;

const below = () => screen.scrollHeight - screen.scrollTop - screen.clientHeight;

function address(path, more = {}) {
  const given = { node: form.node.value, attempt: form.attempt?.value, only_trial: root.dataset.trial, ...more };
  return `/jobs/${root.dataset.job}/log${path}?${new URLSearchParams(Object.entries(given).filter(([, value]) => value))}`;
}

class View {
  #stream;
  marks = []; // Where each excerpt began, and the line before it.

  constructor() {
    view?.close();
    view = this;
    earlier.hidden = later.hidden = true;
    note.textContent = "Loading…";
    lines.replaceChildren();
    this.terminal = new Terminal(lines);
    root.querySelector("a").href = `/api/v1${address("/download")}`;
  }

  close() {
    this.#stream?.close();
    this.#stream = null;
  }

  /** The answer, or nothing if it failed or another view has taken this one's place. */
  async read(path, query) {
    const answer = await call("GET", address(path, query)).catch((error) => {
      if (view === this) note.textContent = error.message;
    });
    return view === this ? answer : undefined;
  }

  /** `where` has a cursor as `after`. Without it, at the end. */
  async open(where) {
    const excerpt = await this.read("", where && { ...where, size: PAGE });
    if (!excerpt) return;
    const cursor = where && excerpt.start;
    this.start = excerpt.start;
    earlier.hidden = where ? where.after === "0-0" : !excerpt.more;
    this.take(excerpt, Boolean(cursor) && excerpt.more);
    screen.scrollTop = cursor ? 0 : screen.scrollHeight;
    if (cursor && !earlier.hidden) {
      const found = lines.firstChild;
      await this.earlier(4096);
      found?.classList.add("found");
      if (found)
        screen.scrollTop +=
          found.getBoundingClientRect().top - screen.getBoundingClientRect().top - screen.clientHeight / 3;
    }
    // Redrawn bars make many bytes into few lines.
    for (
      let size = PAGE;
      !cursor && view === this && !earlier.hidden && lines.childElementCount < 100 && size <= 2 ** 20;
      size *= 4
    ) {
      await this.earlier(size);
    }
  }

  async earlier(size = PAGE) {
    const excerpt = await this.read("", { before: this.start, size });
    if (!excerpt || excerpt.end !== this.start) return;
    const [older, rest] = [new DocumentFragment(), screen.scrollHeight - screen.scrollTop];
    new Terminal(older).write(excerpt.text);
    lines.prepend(older);
    [this.start, earlier.hidden] = [excerpt.start, !excerpt.more];
    screen.scrollTop = screen.scrollHeight - rest;
  }

  async later() {
    const excerpt = await this.read("", { after: this.end, size: PAGE });
    if (excerpt?.start === this.end) this.take(excerpt, excerpt.more);
  }

  /** Adds an excerpt. Unless the view `stays` behind, it then follows the log. */
  take(excerpt, stays) {
    this.marks.push({ cursor: excerpt.start, last: lines.lastChild });
    this.terminal.write(excerpt.text);
    [this.end, later.hidden] = [excerpt.end, !stays];
    const quiet = excerpt.ended ? "The job printed nothing" : "Nothing printed yet";
    note.textContent = excerpt.problem ?? (!lines.firstChild ? quiet : stays || excerpt.ended ? "" : "Live");
    this.follows = !stays && !(excerpt.ended && !excerpt.more);
    if (!this.follows) this.close();
    else this.listen();
  }

  /** A browser allows few connections to one host, so a hidden tab gives its own up. */
  listen() {
    if (this.#stream || !this.follows || document.hidden) return;
    let behind = 0;
    this.#stream = new EventSource(`/api/v1${address("/stream", { after: this.end })}`);
    this.#stream.addEventListener("problem", ({ data }) => (note.textContent = JSON.parse(data).error));
    this.#stream.onerror = () => {
      this.close();
      setTimeout(() => view === this && this.listen(), 3000);
    };
    this.#stream.onmessage = ({ data }) => {
      const excerpt = JSON.parse(data);
      const isAtEnd = below() < 40;
      behind = excerpt.more ? behind + 1 : 0;
      if (isAtEnd && behind > 2) return new View().open(); // It is written faster than it can be drawn.
      this.take(excerpt, !isAtEnd && lines.childElementCount > 2 * MOST_LINES);
      if (isAtEnd) {
        this.forget();
        screen.scrollTop = screen.scrollHeight;
      }
    };
  }

  /** Drops old lines, up to where an excerpt began, so that they can be shown again. */
  forget() {
    while (lines.childElementCount > MOST_LINES && this.marks.length > 1) {
      const { cursor, last } = this.marks.shift();
      while (last?.isConnected) lines.firstChild.remove();
      if (last) [this.start, earlier.hidden] = [cursor, false];
    }
  }
}

class Search extends View {
  constructor(word) {
    super();
    this.word = word;
  }

  async later() {
    later.hidden = true;
    const shown = lines.childElementCount;
    do {
      note.textContent = "Searching…";
      const answer = await this.read("/search", { q: this.word, after: this.next });
      if (!answer) return;
      lines.append(...answer.matches.map((match) => this.#drawn(match)));
      this.next = answer.next;
    } while (this.next && lines.childElementCount - shown < 200);
    later.hidden = !this.next;
    note.textContent = `${lines.childElementCount}${this.next ? "+" : ""} matching line${lines.childElementCount === 1 ? "" : "s"}`;
  }

  #drawn({ cursor, line }) {
    const parts = withoutControls(line).split(
      new RegExp(`(${this.word.replace(/[^\w\s\u0080-\uffff]/g, "\\$&")})`, "i"),
    );
    const onclick = (event) => {
      event.preventDefault();
      screen.focus();
      new View().open({ after: cursor });
    };
    return element(
      "a",
      { href: "#", onclick },
      ...parts.map((part, index) => (index % 2 ? element("mark", {}, part) : part)),
    );
  }
}

const reopen = () => (form.q.value ? new Search(form.q.value).later() : new View().open());

let typing;
form.onsubmit = form.oninput = (event) => {
  event.preventDefault();
  clearTimeout(typing);
  typing = setTimeout(reopen, event.target === form.q ? 300 : 0);
};
form.start.onclick = () => new View().open({ after: "0-0" });
form.end.onclick = () => new View().open();
earlier.onclick = () => view.earlier();
later.onclick = () => view.later();
document.addEventListener("visibilitychange", () => (document.hidden ? view.close() : view.listen()));

// When the charts appear or the window changes, the bottom line stays where it was.
let height = screen.clientHeight;
new ResizeObserver(() => {
  if (!(view instanceof Search)) screen.scrollTop += Math.max(0, height - screen.clientHeight);
  height = screen.clientHeight;
}).observe(screen);

// A job that is retried on other nodes has a new log.
const usage = document.getElementById("usage");
const launch = usage.dataset.launch;
document.addEventListener("updated", () => usage.dataset.launch !== launch && location.reload());

// On Back, a browser restores the form only after the page has loaded, and tells nobody. So the form does not let it,
// and what the user chose is kept with the page's place in the history.
for (const [name, value] of Object.entries(history.state?.log ?? {})) if (form[name]) form[name].value = value;
form.addEventListener("input", () => history.replaceState({ log: Object.fromEntries(new FormData(form)) }, ""));
reopen();
