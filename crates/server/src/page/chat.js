// The chat page. Whatever a model or the server says goes into text nodes, never into HTML.
"use strict";

const $ = (id) => document.getElementById(id);
let conversation = [];
let running = null;

function add(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  Object.assign(element, { className, dir: "auto", textContent: text });
  return parent.appendChild(element);
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    $("settings").open = true;
    throw new Error("This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    $("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Streams the answer to `messages` into the three parts of a reply.
async function answer(messages, signal, { reasoning, content, figures }) {
  const system = $("system").value.trim();
  const body = JSON.stringify({
    model: $("model").value || null,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: $("temperature").valueAsNumber,
    top_p: 0.95,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const log = $("log");
  let [start, tokens, ending] = [null, 0, ""];
  for await (const { model, choices: [choice], usage } of chunksOf(response)) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    if (choice?.delta.reasoning_content) reasoning.append(choice.delta.reasoning_content);
    if (choice?.delta.content) content.append(choice.delta.content);
    if (choice?.finish_reason === "length") ending = " · the context is full";
    // A chunk is about a token; the last one has the true count.
    tokens = usage?.completion_tokens ?? tokens + 1;
    start ??= performance.now();
    const rate = (1000 * (tokens - 1)) / Math.max(performance.now() - start, 1);
    figures.textContent = `${model} · ${tokens} tokens · ${rate.toFixed(1)} tok/s${ending}`;
    if (following) log.scrollTop = log.scrollHeight;
  }
}

async function send(text) {
  const chat = conversation;
  const question = add($("log"), "article", "user", text);
  const reply = add($("log"), "article", "assistant");
  const [reasoning, content, figures] =
    ["reasoning", "content", "figures"].map((name) => add(reply, "div", name));
  reply.scrollIntoView();
  chat.push({ role: "user", content: text });
  $("problem").textContent = "";
  setRunning(new AbortController());
  try {
    await answer(chat, running.signal, { reasoning, content, figures });
  } catch (error) {
    if (error.name === "AbortError") figures.append(" · stopped");
    else $("problem").textContent = error.message;
  }
  setRunning(null);
  if (reasoning.textContent || content.textContent) {
    chat.push({ role: "assistant", content: content.textContent });
  } else {
    // Nothing came, so the message goes back to where it can be sent again.
    chat.pop();
    question.remove();
    reply.remove();
    $("message").value ||= text;
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = running !== null;
  $("stop").hidden = running === null;
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value;
  if (running || !text.trim()) return;
  $("message").value = "";
  send(text);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  conversation = [];
  $("log").replaceChildren();
  $("problem").textContent = "";
};
$("key").onchange = listModels;
listModels();
