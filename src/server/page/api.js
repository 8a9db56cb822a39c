// The server's API.

// The page also works behind a proxy that adds a prefix.
const API_BASE = location.origin + location.pathname.replace(/\/?$/, "/");

class KeyError extends Error {}

// Throws an Error whose message is meant for the user.
async function request(path, key, options = {}) {
  const headers = new Headers({"Content-Type": "application/json"});
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.set("Authorization", `Bearer ${keyBytes}`);
  const response = await fetch(API_BASE + path, {...options, headers}).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), {status: response.status});
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection broke before the reply was complete.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
