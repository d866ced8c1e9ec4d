// Draws messages, pictures and problems.

import { render } from "./markdown.js";
import { picture } from "./storage.js";

export const $ = (id) => document.getElementById(id);

function add(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  Object.assign(element, { className, textContent: text });
  return parent.appendChild(element);
}

function addButton(parent, className, label, onclick) {
  return Object.assign(add(parent, "button", className, label), { type: "button", onclick });
}

// A page on plain HTTP, as a phone sees it over a LAN, has no navigator.clipboard.
function addCopy(parent, label, text) {
  const button = addButton(parent, "copy", "Copy", () => {
    document.addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    }, { once: true });
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  button.ariaLabel = label;
}

function addPicture(parent, id) {
  const image = Object.assign(add(parent, "img", ""), { alt: "Attached picture" });
  picture(id).then((url) => (image.src = url ?? ""));
}

export function showAttached(ids, remove) {
  $("attached").replaceChildren();
  for (const id of ids) {
    const button = addButton($("attached"), "", "", () => remove(id));
    button.title = button.ariaLabel = "Remove this picture";
    addPicture(button, id);
  }
}

// `ways` has the label and the action of each button that follows the text.
export function showProblem(text = "", ways = {}) {
  $("problem").textContent = text;
  for (const [label, action] of Object.entries(ways)) addButton($("problem"), "", label, action);
}

// Returns a function that draws the last message again, if that is an answer.
export function showMessages(messages) {
  const log = $("log");
  let redraw;
  log.replaceChildren();
  messages.forEach((message, index) => {
    const article = add(log, "article", message.role);
    article.classList.toggle("left-out", Boolean(message.leftOut));
    redraw = (message.role === "user" ? showQuestion : showAnswer)(article, message);
    if (message.leftOut && !messages[index + 1]?.leftOut) {
      add(log, "p", "divider", "The model no longer sees the messages above.");
    }
  });
  log.scrollTop = log.scrollHeight;
  return redraw;
}

function showQuestion(article, { pictures, content }) {
  const row = add(article, "div", "pictures");
  pictures.forEach((id) => addPicture(row, id));
  add(article, "div", "", content).dir = "auto";
}

function showAnswer(article, answer) {
  const thoughts = add(article, "details", "thoughts");
  add(thoughts, "summary", "", "Reasoning");
  const reasoning = Object.assign(add(thoughts, "div", "reasoning"), { dir: "auto" });
  const [content, ending, footer] = ["content", "ending", "footer"].map((it) => add(article, "div", it));
  addCopy(footer, "Copy the answer", () => answer.content);
  const figures = add(footer, "span", "figures");
  let drawn;
  const draw = () => {
    const log = $("log");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    reasoning.textContent = answer.reasoning;
    thoughts.hidden = !answer.reasoning;
    // The reasoning folds away when the answer starts. After that, it is the reader's to open.
    if (!drawn && drawn !== answer.content) thoughts.open = !answer.content;
    if (drawn !== answer.content) content.replaceChildren(withCopyButtons(render(answer.content)));
    drawn = answer.content;
    ending.textContent = answer.ending;
    figures.textContent = answer.figures;
    footer.hidden = !answer.figures;
    article.ariaBusy = answer.isOpen;
    if (isFollowing) log.scrollTop = log.scrollHeight;
  };
  draw();
  return draw;
}

function withCopyButtons(fragment) {
  for (const code of fragment.querySelectorAll("pre")) {
    const frame = Object.assign(document.createElement("div"), { className: "code" });
    code.replaceWith(frame);
    addCopy(frame, "Copy the code", () => code.textContent.replace(/\n$/, ""));
    frame.append(code);
  }
  return fragment;
}
