// The chat page: its state, and what each control does.

import { complete, languageModels } from "./client.js";
import * as storage from "./storage.js";
import { $, showAttached, showMessages, showProblem } from "./view.js";

// The controls whose values are kept in the state, under their ids.
const FIELDS = ["message", "model", "system", "temperature", "reasoning"];
const REDRAW_MS = 50;
const RETRY_MS = 1000;

const state = storage.load();
let models = [];
// While an answer is awaited or written, what aborts it.
let running = null;

const key = () => $("key").value.trim();
// Of a model that has yet to be loaded, the server cannot tell.
const seesPictures = () => models.find(({ id }) => id === state.model)?.pictures !== false;

function save() {
  if (!storage.save(state)) showProblem("This browser cannot store the chat, so a reload will lose it.");
}

function showControls() {
  for (const id of FIELDS) if ($(id).value !== state[id]) $(id).value = state[id];
  // A disabled button would take the focus from the box at the second click of a double click.
  $("send").ariaDisabled = $("clear").disabled = $("undo").disabled = running !== null;
  $("stop").hidden = running === null;
  $("undo").hidden = state.previous.length === 0;
  $("attach").hidden = models.length === 0 || !seesPictures();
  showAttached(state.pictures, (id) => change({ pictures: state.pictures.filter((it) => it !== id) }));
}

function change(changes) {
  Object.assign(state, changes);
  if (changes.messages) showMessages(state.messages);
  showControls();
  save();
}

async function listModels() {
  try {
    models = await languageModels(key());
  } catch (error) {
    return explain(error, listModels);
  }
  $("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
  if (models.length === 0) {
    return showProblem("This server has no model that can chat.", { "Try again": listModels });
  }
  const [wanted, model] = [state.model, (models.find(({ id }) => id === state.model) ?? models[0]).id];
  const isReplaced = wanted && wanted !== model;
  showProblem(isReplaced ? `The server no longer has ${wanted}. Your next message goes to ${model}.` : "");
  change({ model });
}

// Says what went wrong, and offers a way on.
function explain({ code, message }, retry) {
  const again = { "Try again": retry };
  switch (code) {
    case "key":
      $("key-field").hidden = false;
      $("settings").open = true;
      $("key").focus();
      return showProblem(key() ? "That API key is wrong. Enter another." : "This server needs its API key.");
    case "unreachable":
    case "draining":
      return showProblem("The server cannot be reached. Check that it is running.", again);
    case "model_not_found":
      return listModels();
    case "context_length_exceeded":
      if (state.messages.every((it) => it.leftOut)) {
        return showProblem("This message is too long for the model. Shorten it, or serve with a larger --ctx.");
      }
      return showProblem("The chat no longer fits in the model's context.", {
        "Leave out the oldest messages": () => {
          leaveOutOldest();
          retry();
        },
      });
    default:
      return showProblem(`The server could not answer: ${message}`, again);
  }
}

// Half of the turns go at once, so that the turns that follow can use the prefix cache again.
function leaveOutOldest() {
  const seen = state.messages.filter((it) => !it.leftOut);
  seen.slice(0, 2 * Math.ceil(seen.length / 4)).forEach((it) => (it.leftOut = true));
}

async function wireMessage({ role, content, reasoning, pictures = [] }) {
  if (reasoning) return { role, content, reasoning_content: reasoning };
  if (pictures.length === 0) return { role, content };
  if (!seesPictures()) return { role, content: `[A picture that you cannot see]\n${content}` };
  const urls = await Promise.all(pictures.map(storage.picture));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

async function request() {
  const seen = state.messages.slice(0, -1).filter((it) => !it.leftOut);
  const system = state.system.trim() ? [{ role: "system", content: state.system }] : [];
  return {
    model: state.model || null,
    messages: [...system, ...(await Promise.all(seen.map(wireMessage)))],
    ...(state.temperature && { temperature: Number(state.temperature), top_p: 0.95 }),
    ...(state.reasoning && { chat_template_kwargs: { enable_thinking: state.reasoning === "on" } }),
  };
}

// Streams the reply into `answer`, and waits for as long as the server's queue is full.
async function stream(answer, signal) {
  const body = await request();
  let [start, tokens] = [null, 0];
  for (;;) {
    try {
      for await (const { model, choices: [choice], usage } of complete(body, key(), signal)) {
        const { content, reasoning_content: reasoning } = choice?.delta ?? {};
        answer.content += content ?? "";
        answer.reasoning += reasoning ?? "";
        if (choice?.finish_reason === "length") answer.ending = "Cut short: the context is full.";
        if (!answer.content && !answer.reasoning) continue;
        $("status").textContent = "";
        // A chunk is about a token; the last one has the true count.
        tokens = usage?.completion_tokens ?? tokens + 1;
        start ??= performance.now();
        const rate = (1000 * (tokens - 1)) / Math.max(performance.now() - start, 1);
        const figures = tokens > 1 ? `${tokens} tokens · ${rate.toFixed(1)} tok/s` : "1 token";
        answer.figures = `${model} · ${figures}`;
      }
      return;
    } catch (error) {
      if (error.code !== "queue_full") throw error;
      $("status").textContent = "The server is busy. Waiting for a place…";
      await new Promise((resume) => setTimeout((signal.onabort = resume), RETRY_MS));
    }
  }
}

// Closes the last answer, and returns whether it has any text. If not, its question goes back to the
// box, before whatever has been typed since.
function closeAnswer(ending) {
  const answer = state.messages.at(-1);
  Object.assign(answer, { isOpen: false, ending: answer.ending || ending });
  if (answer.content || answer.reasoning) return true;
  const [question] = state.messages.splice(-2);
  state.message = [question.content, state.message].filter(Boolean).join("\n\n");
  state.pictures = [...question.pictures, ...state.pictures];
  return false;
}

async function ask(question) {
  const answer = { role: "assistant", content: "", reasoning: "", ending: "", figures: "", isOpen: true };
  state.messages.push(question, answer);
  running = new AbortController();
  showProblem();
  change({});
  $("message").focus();
  $("status").textContent = "Reading the prompt…";
  const redraw = showMessages(state.messages);
  const timer = setInterval(redraw, REDRAW_MS);
  const failure = await stream(answer, running.signal).catch((error) => error);
  const isStopped = running.signal.aborted;
  clearInterval(timer);
  running = null;
  $("status").textContent = "";
  const hasText = closeAnswer(isStopped ? "Stopped." : failure ? "Cut short by an error." : "");
  if (hasText) redraw();
  else showMessages(state.messages);
  if (document.activeElement === $("stop")) $("message").focus();
  change({});
  if (isStopped) return;
  if (failure) explain(failure, hasText ? () => ask({ ...question, leftOut: false }) : send);
  else if (!hasText) showProblem("The model wrote nothing.", { "Try again": send });
}

function send() {
  const { message, pictures } = state;
  if (running || (!message.trim() && pictures.length === 0)) return;
  if (pictures.length > 0 && !seesPictures()) {
    return showProblem(`${state.model} cannot see pictures. Remove them, or choose another model.`);
  }
  Object.assign(state, { message: "", pictures: [] });
  ask({ role: "user", content: message, pictures });
}

async function attach(files) {
  if (!seesPictures()) return showProblem(`${state.model} cannot see pictures.`);
  showProblem();
  for (const file of files) {
    try {
      if (!$("files").accept.split(",").includes(file.type)) throw new Error("it is no PNG, JPEG or WebP file.");
      const id = await storage.addPicture(file);
      change({ pictures: [...state.pictures, id] });
    } catch (error) {
      showProblem(`${file.name} cannot be attached: ${error.message}`);
    }
  }
}

function switchTo(messages) {
  showProblem();
  change({ messages, previous: state.messages });
  $("message").focus();
}

for (const id of FIELDS) {
  $(id).oninput = () => {
    state[id] = $(id).value;
    if (id === "model") showControls();
    save();
  };
}
$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// The second click of a double click must not send again a message that has just come back.
$("send").onclick = (event) => event.detail < 2;
$("send").onmousedown = (event) => event.preventDefault();
$("message").onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.abort();
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => {
  running?.abort();
  $("message").focus();
};
$("clear").onclick = () => state.messages.length > 0 && switchTo([]);
$("undo").onclick = () => switchTo(state.previous);
$("key").onchange = listModels;
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
// Text that is copied from an office program comes with a picture of itself.
$("message").onpaste = ({ clipboardData: { files, types } }) => {
  if (files.length > 0 && !types.includes("text/plain")) attach([...files]);
};
ondragover = (event) => !event.dataTransfer.types.includes("Files");
ondrop = (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
onpagehide = () => running && save();
// Tabs share one chat, so that none overwrites what another has written.
onstorage = (event) => {
  if (event.key !== storage.STATE_KEY || running) return;
  Object.assign(state, storage.load());
  showMessages(state.messages);
  showControls();
};

storage.keepKey($("key"));
$("key-field").hidden = !key();
if (state.messages.at(-1)?.isOpen) closeAnswer("Cut short: the page was closed.");
showMessages(state.messages);
showControls();
listModels();
storage.dropUnusedPictures(state).catch(console.warn);
