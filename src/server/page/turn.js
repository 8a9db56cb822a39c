// One question and its reply. Only the answer is Markdown: all else becomes text nodes.

class TurnView {
  element = fromTemplate("turn");
  #turn;
  #answer = new MarkdownView(this.#part(".answer"));
  #reasoning = this.#part(".reasoning p").appendChild(new Text());
  #hasAnswer = false;
  #drawPending = false;
  #drawMs = 0;

  // `ask(text)` replaces this turn by one with that question.
  constructor(turn, ask) {
    this.#turn = turn;
    this.#part(".question").textContent = turn.question;
    this.#part(".images").append(...(turn.images ?? []).map(imageElement));
    makeCopyButton(this.#part(".copy"), () => turn.answer);
    this.#part(".retry").addEventListener("click", () => ask(turn.question));

    const box = this.#part(".editor textarea");
    makeMessageBox(box);
    onSubmit(box.form, () => box.value.trim() && ask(box.value));
    this.#part(".edit").addEventListener("click", () => this.edit(turn.question));
    this.#part(".cancel").addEventListener("click", () => this.#setEditing(false));
    box.addEventListener("keydown", ({key}) => key === "Escape" && this.#setEditing(false));
    this.draw();
  }

  edit(text) {
    this.#setEditing(true);
    const box = this.#part(".editor textarea");
    box.value = text;
    fitHeight(box);
    box.focus();
  }

  // However fast tokens come and however long the reply is, drawing leaves most of the time free.
  drawSoon() {
    if (this.#drawPending) return;
    this.#drawPending = true;
    setTimeout(() => this.draw(), Math.max(30, 4 * this.#drawMs));
  }

  draw() {
    const start = performance.now();
    const {reasoning, answer, stats} = this.#turn;
    const scroller = this.element.closest("main");
    const atEnd = scroller && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    // The reasoning folds away when the answer starts. After that it is the user's to open.
    if (answer && !this.#hasAnswer) this.#part(".reasoning").open = false;
    this.#hasAnswer = Boolean(answer);
    this.#part(".reasoning").hidden = !reasoning;
    this.#reasoning.appendData(reasoning.slice(this.#reasoning.length));  // Keeps a selection.
    this.#answer.show(answer);
    this.#part(".stats").textContent = stats;
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
    this.#drawPending = false;
    this.#drawMs = performance.now() - start;
  }

  #part(selector) { return this.element.querySelector(selector); }

  #setEditing(editing) {
    this.#part(".editor").hidden = !editing;
    this.#part(".asked").hidden = editing;
  }
}

// Writes a streamed reply into its turn, with its speed.
class TurnWriter {
  #turn;
  #asked = performance.now();
  #first = null;  // The time and token count at the first chunk, and at the latest.
  #latest = null;
  #ending = "";

  constructor(turn) {
    this.#turn = turn;
    turn.stats = "Reading the prompt…";
  }

  add({choices: [{delta, finish_reason}], usage}) {
    this.#turn.reasoning += delta.reasoning_content ?? "";
    this.#turn.answer += delta.content ?? "";
    if (finish_reason === "length") this.#ending = "cut off at the length limit";
    this.#latest = {ms: performance.now(), tokens: usage.completion_tokens};
    this.#first ??= this.#latest;
    this.#turn.stats = this.#stats();
  }

  end(ending) {
    this.#ending ||= ending;
    this.#turn.stats = this.#stats();
  }

  #stats() {
    if (!this.#first) return this.#ending;
    const ms = this.#latest.ms - this.#first.ms;
    const rate = 1000 * (this.#latest.tokens - this.#first.tokens) / ms;
    return [
      `${this.#latest.tokens} tokens`,
      ms > 0 && `${rate.toFixed(1)} tokens/s`,
      `first after ${((this.#first.ms - this.#asked) / 1000).toFixed(2)} s`,
      this.#ending,
    ].filter(Boolean).join(" · ");
  }
}
