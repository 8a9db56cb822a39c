// Chats and settings, in the browser's storage. Each chat has an entry of its own, so that tabs do
// not overwrite each other's. A chat is {id, updated, turns}, and a turn is {question, images,
// reasoning, answer, stats}.

const CHAT_PREFIX = "hadal.chat.";

// `area` is "localStorage" or "sessionStorage", which the user may have turned off.
function readStored(area, key) {
  try {
    return JSON.parse(window[area].getItem(key));
  } catch {
    return null;
  }
}

// Null removes the entry. Returns whether there was room.
function writeStored(area, key, value) {
  try {
    if (value === null) window[area].removeItem(key);
    else window[area].setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function newChat(turns = []) {
  return {id: crypto.getRandomValues(new BigUint64Array(1))[0].toString(36), turns};
}

function loadChat(id) {
  const chat = readStored("localStorage", CHAT_PREFIX + id);
  return Array.isArray(chat?.turns) && chat.turns.length > 0 ? chat : null;
}

// A chat with no turns is removed.
function storeChat({id, turns}) {
  const entry = turns.length > 0 ? {id, updated: Date.now(), turns} : null;
  return writeStored("localStorage", CHAT_PREFIX + id, entry);
}

// The latest first.
function listChats() {
  try {
    return Object.keys(localStorage)
        .filter((key) => key.startsWith(CHAT_PREFIX))
        .map((key) => loadChat(key.slice(CHAT_PREFIX.length)))
        .filter(Boolean)
        .sort((a, b) => b.updated - a.updated);
  } catch {
    return [];
  }
}
