// The pictures that wait to be sent with the next message. Each is a data URL.

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn sends the earlier pictures again, and the browser's storage is small, so a larger file is drawn anew.
const MAX_FILE_BYTES = 2 << 20;
// As many as the server keeps by default.
const MAX_DRAWN_PIXELS = 2048 * 2048;

let pictures = [];
// How many files are still being read.
let unreadPictures = 0;

function addThumbnail(parent, url, index) {
  return Object.assign(add(parent, "img", "thumbnail"), { src: url, alt: `Picture ${index + 1}` });
}

function setPictures(urls) {
  pictures = urls;
  byId("pictures").replaceChildren();
  urls.forEach((url, index) => {
    const item = add(byId("pictures"), "li", "");
    const { alt } = addThumbnail(item, url, index);
    const remove = Object.assign(add(item, "button", "", "×"), { type: "button", ariaLabel: `Remove ${alt}` });
    remove.onclick = () => {
      setPictures(pictures.toSpliced(index, 1));
      byId("question").focus();
    };
  });
}

function redrawn(bitmap) {
  const scale = Math.min(1, Math.sqrt(MAX_DRAWN_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  if (!SENT_AS_THEY_ARE.includes(file.type) || file.size > MAX_FILE_BYTES) return redrawn(bitmap);
  return new Promise((resolve, reject) => {
    Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror: reject }).readAsDataURL(file);
  });
}

async function attach([...files]) {
  showError("");
  unreadPictures += files.length;
  for (const file of files) {
    const url = await dataUrlOf(file).catch(() => null);
    if (url) setPictures([...pictures, url]);
    else showError(`${file.name} is no picture that this browser reads. Use PNG, JPEG, WebP or GIF.`);
    unreadPictures--;
  }
  byId("question").focus();
}

// The content of a user's message.
function contentOf({ question, pictures = [] }) {
  if (!pictures.length) return question;
  return [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
}

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  // The same file may be chosen again.
  target.value = "";
};
