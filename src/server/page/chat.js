// Text from the model, the server and the user only ever becomes text nodes. Paths are relative, so
// the page also works behind a proxy that adds a prefix.

const byId = (id) => document.getElementById(id);

let messages = [];  // The finished turns.
let running = null;  // The AbortController of the reply that is being written.
let apiKey = "";

function showProblem(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = !message;
}

// Throws an Error whose message is meant for the user.
async function request(path, options = {}) {
  const headers = new Headers({"Content-Type": "application/json"});
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  if (apiKey) headers.set("Authorization", `Bearer ${keyBytes}`);
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  byId("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key").focus();
    throw new Error(apiKey ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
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

// One reply on the page. It is drawn at most once a frame, however fast tokens come.
class Reply {
  element = byId("reply").content.firstElementChild.cloneNode(true);
  reasoning = "";
  answer = "";
  #asked = performance.now();
  #first = null;  // The time and token count at the first chunk, and at the latest.
  #latest = null;
  #ending = "";
  #drawPending = false;

  constructor() { this.#draw(); }

  add({choices: [{delta, finish_reason}], usage}) {
    // The reasoning folds away when the answer starts. After that it is the user's to open.
    if (delta.content && !this.answer) this.element.querySelector(".reasoning").open = false;
    this.reasoning += delta.reasoning_content ?? "";
    this.answer += delta.content ?? "";
    if (finish_reason === "length") this.#ending = "cut off at the length limit";
    this.#latest = {ms: performance.now(), tokens: usage.completion_tokens};
    this.#first ??= this.#latest;
    if (!this.#drawPending) requestAnimationFrame(() => this.#draw());
    this.#drawPending = true;
  }

  end(ending) {
    this.#ending ||= ending;
    this.#draw();
  }

  #stats() {
    if (!this.#first) return "Reading the prompt…";
    const ms = this.#latest.ms - this.#first.ms;
    const rate = 1000 * (this.#latest.tokens - this.#first.tokens) / ms;
    return [
      `${this.#latest.tokens} tokens`,
      ms > 0 && `${rate.toFixed(1)} tokens/s`,
      `first after ${((this.#first.ms - this.#asked) / 1000).toFixed(2)} s`,
      this.#ending,
    ].filter(Boolean).join(" · ");
  }

  #draw() {
    this.#drawPending = false;
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    // Appending keeps what the user has selected.
    const extend = (selector, text) => {
      const parent = this.element.querySelector(selector);
      const node = parent.firstChild ?? parent.appendChild(new Text());
      node.appendData(text.slice(node.length));
    };
    extend(".reasoning p", this.reasoning);
    extend(".answer", this.answer);
    this.element.querySelector(".reasoning").hidden = !this.reasoning;
    this.element.querySelector(".stats").textContent = this.#stats();
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  }
}

function requestBody(question) {
  const system = byId("system").value;
  const temperature = byId("temperature").value;
  return JSON.stringify({
    messages: [...(system ? [{role: "system", content: system}] : []), ...messages, question],
    reasoning_effort: byId("effort").value || null,
    temperature: temperature ? Number(temperature) : null,
    stream: true,
    stream_options: {continuous_usage_stats: true},
  });
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

function setPrompt(text) {
  const prompt = byId("prompt");
  if (prompt.value !== text) prompt.value = text;
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight + prompt.offsetHeight - prompt.clientHeight}px`;
}

async function ask(text) {
  const question = {role: "user", content: text};
  const history = messages;  // "New chat" may replace `messages` before the reply ends.
  const bubble = Object.assign(document.createElement("p"),
                               {className: "question", dir: "auto", textContent: text});
  const reply = new Reply();
  byId("turns").append(bubble, reply.element);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  showProblem("");
  setPrompt("");

  setRunning(new AbortController());
  const {signal} = running;
  let ending = "";
  try {
    const options = {method: "POST", body: requestBody(question), signal};
    for await (const chunk of readChunks(await request("chat/completions", options))) {
      reply.add(chunk);
    }
  } catch (error) {
    ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) showProblem(error.message);
  }
  setRunning(null);
  reply.end(ending);
  if (history !== messages) return;

  if (!ending || reply.reasoning || reply.answer) {
    messages.push(question,
                  {role: "assistant", content: reply.answer, reasoning_content: reply.reasoning});
  } else {
    // Nothing came of it, so the question goes back to be sent again.
    bubble.remove();
    reply.element.remove();
    setPrompt([text, byId("prompt").value].filter(Boolean).join("\n"));
  }
}

async function showModel() {
  try {
    const {data: [model]} = await (await request("models")).json();
    byId("model").textContent = model.id;
    showProblem("");
    byId("prompt").focus();
  } catch (error) {
    showProblem(error.message);
  }
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("composer", () => {
  if (!running && byId("prompt").value.trim()) ask(byId("prompt").value);
  byId("prompt").focus();
});
onSubmit("options", () => byId("prompt").focus());
onSubmit("unlock", () => {
  apiKey = byId("key").value.trim();
  showModel();
});

byId("prompt").addEventListener("input", (event) => setPrompt(event.target.value));
byId("prompt").addEventListener("keydown", (event) => {
  // In a Chinese or Japanese input method, Enter chooses a word. Safari marks that with 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("prompt").focus();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  showProblem("");
  byId("prompt").focus();
});

showModel();
