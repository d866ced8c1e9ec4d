// Turns an answer into elements. This is the only place where a model's text is parsed as HTML.

const parser = new marked.Marked({
  breaks: true,
  // HTML in an answer stays text, except for the <br> that models put in tables. A tokenizer that
  // returns false defers to marked's own.
  tokenizer: {
    html: () => undefined,
    tag: (text) => (/^<br ?\/?>/i.test(text) ? false : undefined),
  },
  // A picture would be fetched from elsewhere, so it becomes a link.
  walkTokens(token) {
    if (token.type !== "image") return;
    Object.assign(token, { type: "link", tokens: [{ type: "text", text: token.text || token.href }] });
  },
});

const ALLOWED = {
  ALLOWED_TAGS: ("a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre strong " +
    "table tbody td th thead tr ul").split(" "),
  ALLOWED_ATTR: ["align", "checked", "disabled", "href", "start", "title", "type"],
  RETURN_DOM_FRAGMENT: true,
};

export function render(text) {
  const fragment = DOMPurify.sanitize(parser.parse(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  for (const block of fragment.children) block.dir = block.matches("pre") ? "ltr" : "auto";
  return fragment;
}
