// The open chat, the list of the others, and the settings. The address names the open chat.

const SETTINGS = ["effort", "temperature", "system"];
const LOADING_RETRY_MS = 1000;

let chat = null;
let views = [];  // One for each of the chat's turns.
let running = null;  // The AbortController of the reply that is being written.
let apiKey = readStored("sessionStorage", "hadal.key") ?? "";

function showProblem(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
  byId("unlock").hidden = !(error instanceof KeyError);
  if (error instanceof KeyError) byId("key").focus();
}

function save(changed) {
  if (storeChat(changed)) return;
  showProblem(new Error("The browser has no room to keep this chat. Delete others under Chats."));
}

// Shows the turns from `first` on anew.
function showTurns(first = 0) {
  for (const view of views.splice(first)) view.element.remove();
  for (let index = first; index < chat.turns.length; ++index) {
    views.push(new TurnView(chat.turns[index], (text) => ask(text, chat.turns[index].images, index)));
    byId("turns").append(views[index].element);
  }
  history.replaceState(null, "", `#${chat.id}`);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function openChat(next) {
  running?.abort();
  chat = next;
  showTurns();
  byId("prompt").focus();
}

const openAddressedChat = () => openChat(loadChat(location.hash.slice(1)) ?? newChat());

function requestBody(turns) {
  const system = byId("system").value;
  const temperature = byId("temperature").value;
  const messages = turns.flatMap(({question, images, answer, reasoning}) => [
    {role: "user", content: userContent(question, images)},
    {role: "assistant", content: answer, reasoning_content: reasoning},
  ]);
  return JSON.stringify({
    messages: [...(system ? [{role: "system", content: system}] : []), ...messages.slice(0, -1)],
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
  byId("turns").ariaBusy = controller !== null;
}

function setPrompt(text) {
  byId("prompt").value = text;
  fitHeight(byId("prompt"));
}

// Streams the reply to the chat's last turn. Returns whether anything came of it.
async function answerLastTurn(asked, view) {
  const turn = asked.turns.at(-1);
  const writer = new TurnWriter(turn);
  view.draw();
  setRunning(new AbortController());
  const {signal} = running;
  const keepWhatCame = () => {
    writer.end("stopped");
    save(asked);
  };
  addEventListener("pagehide", keepWhatCame);
  let ending = "";
  try {
    const options = {method: "POST", body: requestBody(asked.turns), signal};
    for await (const chunk of readChunks(await request("chat/completions", apiKey, options))) {
      writer.add(chunk);
      view.drawSoon();
    }
  } catch (error) {
    ending = signal.aborted ? "stopped" : "interrupted";
    if (!signal.aborted) showProblem(error);
  }
  removeEventListener("pagehide", keepWhatCame);
  setRunning(null);
  writer.end(ending);
  view.draw();
  return Boolean(!ending || turn.reasoning || turn.answer);
}

// Asks in place of turn `index`. If later turns follow it, they stay, and a new chat branches off.
async function ask(question, images, index) {
  if (running) return;
  const before = {...chat};
  const turn = {question, images, reasoning: "", answer: "", stats: ""};
  const turns = [...chat.turns.slice(0, index), turn];
  const asked = index + 1 < chat.turns.length ? newChat(turns) : {id: chat.id, turns};
  chat = asked;
  showTurns(index);
  showProblem(null);
  if (await answerLastTurn(asked, views[index])) return save(asked);
  if (chat !== asked) return;

  // Nothing came of it, so the question goes back to where it was written.
  chat = before;
  showTurns(index);
  if (index === chat.turns.length) {
    setPrompt([question, byId("prompt").value].filter(Boolean).join("\n"));
    attachImages(images);
  } else if (question !== chat.turns[index].question) {
    views[index].edit(question);
  }
}

function deleteChat(id) {
  if (id === chat.id) {
    chat.turns = [];  // So that a reply which is still coming does not store it again.
    openChat(newChat());
  }
  storeChat({id, turns: []});
}

function chatListItem({id, updated, turns}) {
  const item = fromTemplate("chat");
  item.querySelector(".title").textContent = turns[0].question.slice(0, 200) || "An image";
  item.querySelector("time").textContent =
      new Date(updated).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  item.ariaCurrent = id === chat.id;
  item.querySelector(".open").addEventListener("click", () => {
    byId("chats").close();
    if (id !== chat.id) openChat(loadChat(id) ?? newChat());
  });
  item.querySelector(".delete").addEventListener("click", () => {
    if (!confirm("Delete this chat?")) return;
    deleteChat(id);
    item.remove();
  });
  return item;
}

async function showModel() {
  try {
    const {data: [model]} = await (await request("models", apiKey)).json();
    byId("model").textContent = model.id;
    byId("attach").hidden = !model.input_modalities?.includes("image");
    showProblem(null);
    byId("prompt").focus();
  } catch (error) {
    showProblem(error);
    if (error.status === 503) setTimeout(showModel, LOADING_RETRY_MS);
  }
}

makeMessageBox(byId("prompt"));
onSubmit(byId("composer"), () => {
  const text = byId("prompt").value;
  const images = attachedImages();
  byId("prompt").focus();
  if (running || (!text.trim() && images.length === 0)) return;
  setPrompt("");
  byId("attached").replaceChildren();
  ask(text, images, chat.turns.length);
});
const attachFiles = (files) => Promise.all([...files].map(readImage)).then(attachImages, showProblem);
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({target}) => {
  attachFiles(target.files);
  target.value = "";
  byId("prompt").focus();
});
byId("prompt").addEventListener("paste", ({clipboardData}) => {
  // Office programs add a picture of the text that they copy.
  if (!byId("attach").hidden && !clipboardData.getData("text/plain")) attachFiles(clipboardData.files);
});
onSubmit(byId("options"), () => byId("prompt").focus());
onSubmit(byId("unlock"), () => {
  apiKey = byId("key").value.trim();
  writeStored("sessionStorage", "hadal.key", apiKey);
  showModel();
});
for (const name of SETTINGS) {
  const [field, key] = [byId(name), `hadal.${name}`];
  field.value = readStored("localStorage", key) ?? "";
  field.addEventListener("input", () => writeStored("localStorage", key, field.value));
}

byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("prompt").focus();
});
byId("clear").addEventListener("click", () => {
  openChat(newChat());
  if (byId("unlock").hidden) showProblem(null);
});
byId("list").addEventListener("click", () => {
  byId("chats").querySelector("ul").replaceChildren(...listChats().map(chatListItem));
  byId("chats").showModal();
});
addEventListener("hashchange", openAddressedChat);
// Another tab has the same chat open.
addEventListener("storage", ({key}) => {
  if (key === CHAT_PREFIX + chat.id && !running) openAddressedChat();
});
addEventListener("pagehide", () => writeStored("sessionStorage", "hadal.draft", byId("prompt").value));

setPrompt(readStored("sessionStorage", "hadal.draft") ?? "");
openAddressedChat();
showModel();
