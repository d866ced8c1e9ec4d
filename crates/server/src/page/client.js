// Talks to the server.

// `code` is the server's own, or "unreachable" or "key".
export class Failure extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

// `fetch` and its streams report a broken connection as a TypeError.
function unreachable(error) {
  throw error instanceof TypeError ? new Failure("unreachable") : error;
}

async function call(path, key, options = {}) {
  // A header cannot hold other characters, and no key has them.
  if (/[^!-~]/.test(key)) throw new Failure("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) throw new Failure("key");
  const error = (await response.json().catch(() => null))?.error;
  throw new Failure(error?.code, error?.message ?? `The server answered ${response.status}.`);
}

export async function languageModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.filter((model) => model.kind === "language");
}

// Yields the chunks of a chat completion.
export async function* complete(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Failure("unreachable");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}
