// Whatever comes from the model is added as text, and never as HTML.

const chatId = location.pathname.split("/").pop();
const api = `/api/chat/${chatId}`;
const otherTabs = new BroadcastChannel(chatId);
const SILENCE_MS = 25_000; // the server sends a comment every ten seconds
const DOUBLE_CLICK_MS = 500;
const STATUS = {
  waiting: "Waiting for the model…",
  retrying: "The model was interrupted. Asking again…",
  reconnecting: "Reconnecting…",
  asking: "Waiting for your approval.",
};
const UNFINISHED = {
  length: "The answer reached its length limit.",
  "content-filter": "The model declined to go on.",
};

const $ = (selector, parent = document) => parent.querySelector(selector);
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const input = $("textarea");
const turns = [];
let hasLoaded = false;
let notice = "";
let wasJustPressed = false;

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

function posting(body) {
  const headers = { "content-type": "application/json" };
  return { method: "POST", headers, body: JSON.stringify(body) };
}

async function problemIn(response) {
  const { detail } = await response.json().catch(() => ({}));
  return typeof detail === "string" ? detail : "The answer could not be loaded.";
}

// An EventSource would do, but it cannot post, and it gives up at a proxy's 502 during a deploy.
async function* chunksIn(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; onBytes()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const [, id, data] = event.match(/^id: (.*)\ndata: (.*)$/s) ?? [];
      if (id) yield [id, JSON.parse(data)];
    }
  }
}

class Turn {
  state = "new";
  isFollowing = false;

  constructor(question) {
    this.question = question;
    this.number = turns.push(this) - 1;
    this.element = $("#turns").appendChild(copyOf("#turn"));
    $(".question", this.element).textContent = question;
  }

  /** Shows the answer from its start, over as many connections as that takes. */
  async follow(options = {}) {
    if (this.isFollowing) return;
    Object.assign(this, { isFollowing: true, hasBegun: false, lastId: "", state: "waiting" });
    for (let failures = 0; this.isFollowing; failures++) {
      render();
      const idBefore = this.lastId;
      await this.read(this.hasBegun ? {} : options).catch(console.debug);
      if (!this.isFollowing) break;
      if (this.lastId !== idBefore) failures = 0;
      this.isReconnecting = true;
      render();
      await new Promise((wake) => setTimeout(wake, Math.min(250 * 2 ** failures, 3000)));
    }
    render();
  }

  async read({ ask, watch = false, onStart }) {
    const connection = new AbortController();
    let timer;
    const expectBytes = () => {
      clearTimeout(timer);
      timer = setTimeout(() => connection.abort(), SILENCE_MS);
    };
    expectBytes();
    const url = ask ? "/api/chat" : `${api}/stream?turn=${this.number}&watch=${watch}`;
    const request = ask ? posting(ask) : { headers: { "last-event-id": this.lastId } };
    const response = await fetch(url, { ...request, cache: "no-store", signal: connection.signal });
    if (response.status > 500) return; // a proxy is looking for the next worker
    this.isReconnecting = false;
    if (response.status !== 200) return this.refused(await problemIn(response), ask);
    render();
    for await (const [id, chunk] of chunksIn(response, expectBytes)) {
      this.lastId = id;
      this.show(chunk);
      if (chunk.type === "start") onStart?.();
      render();
    }
  }

  refused(problem, ask) {
    this.end("failed", problem);
    if (!ask) return;
    // The server does not have this question, so it goes back into the box.
    turns.pop().element.remove();
    input.value ||= this.question;
    notice = problem;
    load();
  }

  end(state, problem = "") {
    Object.assign(this, { state, problem, isFollowing: false });
  }

  show(chunk) {
    const answer = $(".answer", this.element);
    const part = this.parts?.get(chunk.id ?? chunk.toolCallId);
    switch (chunk.type) {
      case "start":
        Object.assign(this, { hasBegun: true, parts: new Map() });
        return answer.replaceChildren();
      case "start-step":
        return add(answer, "div", "step");
      case "reset-step":
        return answer.lastChild.replaceChildren();
      case "text-start":
      case "reasoning-start": {
        const prose = add(answer.lastChild, "p", chunk.type.replace("-start", ""));
        return this.parts.set(chunk.id, Object.assign(prose, { dir: "auto" }));
      }
      case "text-delta":
      case "reasoning-delta":
        return part.append(chunk.delta);
      case "source-url": {
        const link = add(answer.lastChild, "a", "source", chunk.title ?? chunk.url);
        return Object.assign(link, { href: chunk.url, target: "_blank", rel: "noreferrer" });
      }
      case "tool-input-start": {
        const card = answer.lastChild.appendChild(copyOf("#tool"));
        $("code", card).textContent = chunk.toolName;
        return this.parts.set(chunk.toolCallId, card);
      }
      case "tool-input-available":
        for (const [name, value] of Object.entries(chunk.input)) {
          add($("dl", part), "dt", "", name);
          add($("dl", part), "dd", "", textOf(value));
        }
        return;
      case "tool-approval-request":
        for (const button of part.querySelectorAll("button")) {
          const verdict = { call_id: chunk.approvalId, approved: button.value === "true" };
          button.onclick = () => act("verdict", verdict);
        }
        return showCall(part, "Needs approval");
      case "tool-output-available":
        return showCall(part, "Done", textOf(chunk.output));
      case "tool-output-denied":
        return showCall(part, "Refused");
      case "tool-input-error":
      case "tool-output-error":
        return showCall(part, "Failed", chunk.errorText);
      case "data-status":
        return (this.state = chunk.data.state);
      case "finish":
        if (UNFINISHED[chunk.finishReason]) add(answer, "p", "note", UNFINISHED[chunk.finishReason]);
        return this.end($(".verdict:not([hidden])", answer) ? "asking" : "done");
      case "abort":
        add(answer, "p", "note", "Stopped");
        return this.end("stopped");
      case "error":
        return this.end("failed", chunk.errorText);
    }
  }
}

function textOf(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

function showCall(card, state, output = "") {
  card.dataset.state = $(".state", card).textContent = state;
  Object.assign($(".output", card), { textContent: output, hidden: !output });
  $(".verdict", card).hidden = state !== "Needs approval";
}

/** Shows the turns that the server has, and follows those that this tab has not seen end. */
async function load() {
  const response = await fetch(api, { cache: "no-store" }).catch(() => null);
  if (!response || response.status > 500) return setTimeout(load, 1000);
  if (!response.ok) {
    notice = await problemIn(response);
    return render();
  }
  const chat = await response.json();
  $("#model").textContent = `with ${chat.model}`;
  for (const [number, { question, status }] of chat.turns.entries()) {
    const turn = turns[number] ?? new Turn(question);
    if (turn.state === "done" || turn.state === "stopped") continue;
    if (turn.state === "failed" && status === "failed") continue;
    // Only the user may have a failed answer tried again, by a reload or by the button.
    turn.follow({ watch: hasLoaded && turn.state !== "asking" });
  }
  hasLoaded = true;
  render();
}

async function act(action, body = {}) {
  const response = await fetch(`${api}/${action}`, posting(body)).catch(() => null);
  notice = response?.ok ? "" : response ? await problemIn(response) : "The server is out of reach.";
  render();
  announce();
}

function ask(text) {
  if (!text.trim() || !hasLoaded || turns.at(-1)?.isFollowing) return;
  // The server has the history, and needs only to know which turn this is.
  const earlier = turns.map(() => ({ role: "user" }));
  const messages = [...earlier, { role: "user", parts: [{ type: "text", text }] }];
  input.value = notice = "";
  new Turn(text.trim()).follow({ ask: { id: chatId, messages }, onStart: announce });
  $("main").scrollTop = 0;
}

function announce() {
  otherTabs.postMessage("changed");
  load();
}

function render() {
  const turn = turns.at(-1);
  const isBusy = Boolean(turn?.isFollowing);
  const state = isBusy && turn.isReconnecting ? "reconnecting" : (turn?.state ?? "");
  const status = notice || (state === "failed" ? turn.problem : (STATUS[state] ?? ""));
  if ($("#status").textContent !== status) $("#status").textContent = status;
  document.body.dataset.state = state;
  $("#status-line").className = notice || state === "failed" ? "problem" : isBusy ? "busy" : "";
  $("#retry").hidden = state !== "failed";
  $("#welcome").hidden = !hasLoaded || turns.length > 0;
  $("#send").hidden = isBusy;
  $("#send").disabled = wasJustPressed || !hasLoaded || !input.value.trim();
  $("#stop").hidden = !isBusy;
  $("#stop").disabled = wasJustPressed || !turn?.hasBegun;
}

/** Send and Stop take each other's place, so a double click would press both. */
function notePress() {
  wasJustPressed = true;
  render();
  setTimeout(() => {
    wasJustPressed = false;
    render();
  }, DOUBLE_CLICK_MS);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  notePress();
  ask(input.value);
};
input.oninput = render;
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(input.value);
};
$("#suggestions").onclick = ({ target }) => target.matches("button") && ask(target.textContent);
$("#stop").onclick = () => {
  notePress();
  act("stop");
};
$("#retry").onclick = () => {
  notice = "";
  turns.at(-1).follow({ onStart: () => otherTabs.postMessage("changed") });
};
otherTabs.onmessage = load;
load();
