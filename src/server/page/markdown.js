// A model's Markdown as elements. HTML in it stays text, and an image becomes a link, so a reply can
// neither run nor fetch anything. What marked writes still passes DOMPurify, and code and formulas
// are built as nodes.

const MAX_MARKDOWN_LENGTH = 200_000;  // A longer reply is shown as it is.
const MAX_HIGHLIGHTED_LENGTH = 30_000;

const PURITY = {
  ALLOWED_TAGS: ("a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table " +
                 "tbody td th thead tr ul").split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: true,
};

// Markdown would eat a formula's backslashes. A dollar sign beside a space or a word is money, or a
// shell's variable.
const SHOWN_FORMULA = /^ {0,3}(?:\\\[([^]{1,4000}?)\\\]|\$\$([^]{1,4000}?)\$\$)/;
const INLINE_FORMULA = /^(?:\\\(([^]{1,1000}?)\\\)|\$(?![\s({])([^$`\n]{1,200})(?<!\s)\$(?![\w({]))/;

function formulaSyntax(name, level, pattern, opening, className) {
  return {
    name,
    level,
    start: (text) => opening.exec(text)?.index,
    tokenizer(text) {
      const match = pattern.exec(text);
      return match ? {type: name, raw: match[0], tex: match[1] ?? match[2]} : undefined;
    },
    renderer: ({tex}) => `<code class="${className}">${encodeURIComponent(tex)}</code>`,
  };
}

Prism.manual = true;
marked.use({
  breaks: true,
  mangle: false,
  tokenizer: {html() {}, tag() {}},
  renderer: {
    image(href, title, text) { return this.link(href, title, text || "image"); },
    checkbox: (checked) => checked ? "☑ " : "☐ ",
  },
  extensions: [
    formulaSyntax("formulaBlock", "block", SHOWN_FORMULA, /(?<=\n) {0,3}(\\\[|\$\$)/, "tex shown"),
    formulaSyntax("inlineFormula", "inline", INLINE_FORMULA, /\\[([]|\$/, "tex"),
    formulaSyntax("shownFormula", "inline", SHOWN_FORMULA, /\\\[|\$\$/, "tex shown"),
  ],
});

// marked's time grows with the square of a paragraph's length, so a long one is read in pieces,
// which end with a line or a word where they can.
const PIECE = /[^]{1,2000}$|[^]{1,2000}(?=\n)|[^]{1,2000}(?= )|[^]{1,2000}/gu;

class PiecewiseLexer extends marked.Lexer {
  inlineTokens(text, tokens = []) {
    for (const piece of text.match(PIECE) ?? []) super.inlineTokens(piece, tokens);
    return tokens;
  }
}

function typesetFormula(code) {
  const tex = decodeURIComponent(code.textContent);
  const displayMode = code.classList.contains("shown");
  const formula = makeElement("span", {className: displayMode ? "formula shown" : "formula"});
  try {
    katex.render(tex, formula, {displayMode, output: "mathml", strict: false, maxSize: 10});
  } catch {
    formula.replaceChildren(makeElement("code", {textContent: tex}));
  }
  code.replaceWith(formula);
}

// `tokens` is Prism's tree.
function colouredNodes(tokens) {
  return [tokens].flat().map((token) => typeof token === "string" ?
      token :
      makeElement("span", {className: `token-${token.type}`}, colouredNodes(token.content)));
}

function frameCode(code) {
  const text = code.textContent.replace(/\n$/, "");
  const language = code.className.replace(/^language-/, "");
  const grammar = Object.hasOwn(Prism.languages, language.toLowerCase()) &&
                  Prism.languages[language.toLowerCase()];
  const isColoured = typeof grammar === "object" && text.length <= MAX_HIGHLIGHTED_LENGTH;
  const frame = fromTemplate("code");
  frame.querySelector("span").textContent = language;
  frame.querySelector("pre").append(
      makeElement("code", {}, colouredNodes(isColoured ? Prism.tokenize(text, grammar) : text)));
  makeCopyButton(frame.querySelector("button"), () => text);
  code.parentElement.replaceWith(frame);
}

function renderBlock(token) {
  const nodes = DOMPurify.sanitize(marked.parser([token]), PURITY);
  nodes.querySelectorAll("pre > code").forEach(frameCode);
  nodes.querySelectorAll("code.tex").forEach(typesetFormula);
  for (const link of nodes.querySelectorAll("a")) {
    Object.assign(link, {target: "_blank", rel: "noopener noreferrer"});
  }
  return makeElement("div", {dir: "auto"}, [nodes]);
}

// Shows a text that grows. Blocks that have not changed stay, with what is selected in them.
class MarkdownView {
  #element;
  #sources = [];  // Of each child.

  constructor(element) { this.#element = element; }

  show(text) {
    try {
      if (text.length <= MAX_MARKDOWN_LENGTH) {
        return this.#showBlocks(new PiecewiseLexer().lex(text));
      }
    } catch {
      // It nests too deeply for the parser.
    }
    this.#sources = [null];
    this.#element.replaceChildren(makeElement("p", {className: "plain", textContent: text}));
  }

  #showBlocks(tokens) {
    const blocks = tokens.filter(({type}) => type !== "space");
    // A link's definition may come after its use.
    const links = JSON.stringify(tokens.links);
    const sources = blocks.map(({raw}) => raw.includes("]") ? raw + links : raw);
    let kept = 0;
    while (kept < sources.length && sources[kept] === this.#sources[kept]) ++kept;
    while (this.#element.childElementCount > kept) this.#element.lastChild.remove();
    for (const block of blocks.slice(kept)) this.#element.append(renderBlock(block));
    this.#sources = sources;
  }
}
