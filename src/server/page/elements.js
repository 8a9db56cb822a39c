// Small helpers for the document.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

function makeElement(tag, properties, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children) element.append(child);
  return element;
}

function fitHeight(textarea) {
  textarea.style.height = "auto";
  const borders = textarea.offsetHeight - textarea.clientHeight;
  textarea.style.height = `${textarea.scrollHeight + borders}px`;
}

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

// The box grows with its text, and Enter submits its form.
function makeMessageBox(textarea) {
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("keydown", (event) => {
    // In a Chinese or Japanese input method, Enter chooses a word. Safari marks that with 229.
    const isChoosing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isChoosing) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers keep that from a page that comes over plain HTTP from another machine.
  const box = makeElement("textarea", {value: text, className: "unseen"});
  document.body.append(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  if (!copied) throw new Error("The browser refused to copy.");
}

function makeCopyButton(button, getText) {
  button.addEventListener("click", async () => {
    button.textContent = await copyText(getText()).then(() => "Copied", () => "Not copied");
    setTimeout(() => button.textContent = "Copy", 1500);
  });
}
