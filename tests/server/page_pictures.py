"""Gives pictures to the page of a model that sees. Usage: page_pictures.py SERVER_URL API_KEY [SCREENSHOT_FOLDER]"""

import base64
import random
import struct
import zlib

from page import LANDSCAPE, SMALL_PHONE, expect, in_chromium

DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, type, data] of files) {
    dataTransfer.items.add(new File([Uint8Array.from(atob(data), (it) => it.charCodeAt(0))], name, { type }));
  }
  const event = (kind) => new DragEvent(kind, { dataTransfer, bubbles: true, cancelable: true });
  return ["dragover", "drop"].every((kind) => !document.body.dispatchEvent(event(kind)));
}"""
COPY = """async ([url, text]) => {
  const bytes = Uint8Array.from(atob(url.split(",")[1]), (it) => it.charCodeAt(0));
  const texts = text ? { "text/plain": text, "text/html": text } : {};
  const picture = new Blob([bytes], { type: "image/png" });
  await navigator.clipboard.write([new ClipboardItem({ "image/png": picture, ...texts })]);
}"""
SIZES = "(all) => Promise.all(all.map((it) => it.decode().then(() => [it.naturalWidth, it.naturalHeight])))"


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    noise = random.Random(width)
    rows = b"".join(b"\0" + noise.randbytes(3 * width) for _ in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b"")


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def drop(chat, *files):
    listed = [
        [name, "image/png" if name.endswith("png") else "", base64.b64encode(data).decode()] for name, data in files
    ]
    assert chat.page.evaluate(DROP, listed), "the browser would leave the page for the file"


def waiting(chat):
    return chat.page.locator("#pictures img")


def urls(message):
    return [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]


def pictures_are_dropped_removed_and_sent(chat):
    files = [png(width, 64) for width in (96, 128, 160)]
    drop(chat, *(("shot.png", data) for data in files))
    expect(waiting(chat)).to_have_count(3)
    chat.click("Remove Picture 2")
    assert waiting(chat).evaluate_all(SIZES) == [[96, 64], [160, 64]]
    chat.shoot("waiting")
    chat.ask("What are these?")
    [asked] = chat.bodies[-1]["messages"]
    assert urls(asked) == [data_url(files[0]), data_url(files[2])] and asked["content"][-1]["text"] == "What are these?"
    expect(chat.alert).to_be_hidden()
    expect(waiting(chat)).to_have_count(0)
    chat.click("Compare with plain")
    expect(chat.page.locator(".verdict")).to_contain_text("The same text")

    drop(chat, ("shot.png", files[1]))
    expect(waiting(chat)).to_have_count(1)
    chat.page.reload()
    assert chat.page.locator(".sent img").evaluate_all(SIZES) == [[96, 64], [160, 64]]
    chat.enter_key()
    chat.ask("")
    first, _, last = chat.bodies[-1]["messages"]
    assert first == asked and urls(last) == [data_url(files[1])]
    expect(chat.page.locator(".runs")).to_have_count(2)
    chat.shoot("sent")


def a_picture_is_pasted_unless_it_shows_copied_text(chat):
    chat.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for text in ("", "A cell"):
        chat.page.evaluate(COPY, [data_url(png(96, 64)), text])
        chat.box.press("ControlOrMeta+v")
        expect(chat.box).to_have_value(text)
        expect(waiting(chat)).to_have_count(1)
    assert waiting(chat).evaluate_all(SIZES) == [[96, 64]]


def a_large_file_is_chosen_and_drawn_smaller(chat):
    with chat.page.expect_file_chooser() as chooser:
        chat.click("Add picture")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": png(4400, 1100)})
    expect(waiting(chat)).to_have_count(1)
    [[width, height]] = waiting(chat).evaluate_all(SIZES)
    assert (
        4095 <= width <= 4096
        and 1023 <= height <= 1024
        and waiting(chat).get_attribute("src").startswith("data:image/jpeg")
    )
    for width, height in (SMALL_PHONE, LANDSCAPE):
        chat.page.set_viewport_size({"width": width, "height": height})
        assert not chat.page.locator("html").evaluate("(it) => it.scrollWidth > it.clientWidth")
        for selector in ("#pictures button", "#attach", "#send"):
            expect(chat.page.locator(selector)).to_be_in_viewport(ratio=0.99)
        chat.shoot(f"picture-{width}x{height}")


def a_refusal_names_its_cause_and_keeps_the_picture(chat):
    drop(chat, ("notes.txt", b"milk"), ("line.png", png(402, 2)))
    expect(chat.alert).to_contain_text("notes.txt is no picture")
    expect(waiting(chat)).to_have_count(1)
    chat.ask("And this?")
    expect(chat.alert).to_contain_text("at most 200 times")
    expect(chat.box).to_have_value("And this?")
    assert waiting(chat).evaluate_all(SIZES) == [[402, 2]]


in_chromium(
    pictures_are_dropped_removed_and_sent,
    a_picture_is_pasted_unless_it_shows_copied_text,
    a_large_file_is_chosen_and_drawn_smaller,
    a_refusal_names_its_cause_and_keeps_the_picture,
)
