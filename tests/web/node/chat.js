// The client under useChat, with plain state. Each line of input is code to run, and is answered
// with a line that says how the chat then stands.
import { createInterface } from "node:readline";
import { AbstractChat, DefaultChatTransport } from "ai";

const api = `${process.argv[2]}/api/chat`;
const headers = { cookie: "browser=node" };
let chat, statuses, finish;

function reload(messages = []) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => (state.messages = state.messages.with(at, message)),
    snapshot: (value) => structuredClone(value),
  };
  statuses = [];
  chat = new (class extends AbstractChat {})({
    id: "one",
    state,
    transport: new DefaultChatTransport({ api, headers }),
    onData: ({ data }) => statuses.push(data.state),
    onFinish: ({ finishReason }) => (finish = { finishReason }),
  });
}

function post(action, body = {}) {
  const json = { "content-type": "application/json", ...headers };
  return fetch(`${api}/one/${action}`, { method: "POST", headers: json, body: JSON.stringify(body) });
}

async function until(condition) {
  while (!condition()) await new Promise((wake) => setTimeout(wake, 5));
}

const shows = (text) => until(() => chat.lastMessage?.parts.some((p) => p.text?.includes(text)));

reload();
for await (const line of createInterface({ input: process.stdin })) {
  await eval(`(async () => { ${line} })()`);
  const { messages, status, error } = chat;
  console.log(JSON.stringify({ messages, status, error: error?.message, statuses, ...finish }));
}
process.exit();
