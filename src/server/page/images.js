// Images for a question, as data URLs.

// The browser's storage is small, and the model sees no more pixels than this.
const MOST_KEPT_BYTES = 300_000;
const MOST_KEPT_PIXELS = 1_800_000;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];

async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  if (file.size <= MOST_KEPT_BYTES && SENT_AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, Math.sqrt(MOST_KEPT_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = makeElement("canvas", {width, height});
  const pen = Object.assign(canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

const imageElement = (src) => makeElement("img", {src, alt: "An attached image"});

function userContent(question, images = []) {
  if (images.length === 0) return question;
  return [...images.map((url) => ({type: "image_url", image_url: {url}})), {type: "text", text: question}];
}

// The images that wait beside the message box. Pressing one removes it.
function attachImages(images) {
  for (const image of images) {
    const button = makeElement("button", {type: "button", title: "Remove"}, [imageElement(image)]);
    button.addEventListener("click", () => button.remove());
    byId("attached").append(button);
  }
}

const attachedImages = () => [...byId("attached").querySelectorAll("img")].map(({src}) => src);
