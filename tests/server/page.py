"""Uses the page of a server of the demo pair in Chromium. Usage: page.py SERVER_URL API_KEY [SCREENSHOT_FOLDER]"""

import json
import os
import re
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

URL, KEY, *SCREENSHOTS = sys.argv[1:]
STORY = "Tell a story about Ada the fox in the forest."
TABLE = "Write the 7 times table up to 12."
DESKTOP, PHONE, SMALL_PHONE, LANDSCAPE = (900, 620), (375, 667), (320, 568), (568, 320)
CHROMIUM = os.environ.get("REDRAFT_TEST_CHROMIUM") or shutil.which("chromium")
if not CHROMIUM:
    sys.exit("install chromium, or name a browser in REDRAFT_TEST_CHROMIUM")
# Only there to turn a hang into a failure.
expect.set_options(timeout=120_000)

# Lets the next reply's first `count` events through, and then stalls or breaks the connection.
CUT_NEXT_REPLY = """([count, breaks]) => {
  const realFetch = window.fetch;
  window.fetch = async (path, options) => {
    if (!options.body) return realFetch(path, options);
    window.fetch = realFetch;
    const events = (await (await realFetch(path, options)).text()).split(/(?<=\\n\\n)/).slice(0, count);
    const start = (stream) => stream.enqueue(new TextEncoder().encode(events.join("")));
    return new Response(new ReadableStream({ start, pull: (stream) => breaks && stream.close() }));
  };
}"""


class Chat:
    """The page in a tab of its own. `extra` is added to each request, and `bodies` are those that the page sent."""

    def __init__(self, browser, size):
        self.page = page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(120_000)
        self.errors, self.bodies, self.extra = [], [], {}
        page.on("pageerror", lambda error: self.errors.append(error))
        page.route("**/chat/completions", self.pass_on)
        page.goto(URL)
        self.box, self.send = page.get_by_label("Message"), page.locator("#send")
        self.answers, self.alert = page.locator(".answer"), page.get_by_role("alert")
        self.status = page.locator(".status").last
        self.enter_key()

    def enter_key(self):
        self.page.get_by_label("API key").fill(KEY)

    def pass_on(self, route):
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=self.bodies[-1] | self.extra)

    def begin(self, question):
        self.box.fill(question)
        self.box.press("Enter")

    def ask(self, question):
        self.begin(question)
        expect(self.send).to_have_text("Send")

    def ask_for(self, answer):
        """The real server is made to give this answer."""
        self.extra = {"structured_outputs": {"grammar": f"start: {json.dumps(answer)}"}}
        self.ask(answer)
        self.extra = {}

    def click(self, name, nth=-1):
        self.page.get_by_role("button", name=name).nth(nth).click()
        expect(self.send).to_have_text("Send")

    def draft(self, length):
        self.page.get_by_label("Draft length").select_option(length)

    def shoot(self, name):
        for folder in SCREENSHOTS:
            self.page.screenshot(path=f"{folder}/{name}.png")


def run_again_gives_the_same_text_and_both_speeds(chat):
    chat.extra = {"temperature": 1.5, "max_tokens": 60}
    chat.draft("0")
    chat.ask(STORY)
    chat.ask(TABLE)
    texts = chat.answers.all_inner_texts()
    assert chat.answers.locator(".drafted").count() == 0
    chat.draft("7")
    for nth in (1, 0):
        chat.click("Run again", nth)
        assert chat.bodies[-1] == chat.bodies[nth] | {"draft": 7}
        turn = chat.page.locator("article").nth(nth)
        expect(turn.locator(".verdict")).to_have_text(re.compile(r"The same text, .* tokens/s .* tokens/s"))
        expect(turn.locator(".runs td:first-child")).to_have_text(["0 (plain)", "7"])
        expect(turn.locator(".verdict")).to_be_in_viewport()
    assert chat.answers.all_inner_texts() == texts and chat.bodies[0]["seed"] != chat.bodies[1]["seed"]
    chat.extra |= {"seed": 1, "temperature": 50}
    chat.click("Run again")
    expect(chat.page.locator(".verdict").last).to_contain_text("differed")
    assert chat.answers.all_inner_texts() == texts


def the_toy_offers_its_tasks_and_drafts_are_explained(chat):
    expect(chat.page.locator("#tasks button")).to_have_count(4)
    expect(chat.page.locator("#legend")).to_contain_text("tree:31")
    chat.shoot("empty")
    chat.draft("7")
    chat.click(STORY)
    expect(chat.answers).to_contain_text("Ada the fox lived in the forest.")
    colours = {
        chat.answers.locator(f".{origin}").first.evaluate("span => getComputedStyle(span).backgroundColor")
        for origin in ("drafted", "corrected", "target")
    }
    assert len(colours) == 3, colours
    expect(chat.page.locator(".positions li")).to_have_text([re.compile(r"^\d+$")] * 7)
    chat.click("Compare with plain")
    expect(chat.page.locator(".verdict")).to_contain_text("The same text")
    assert chat.answers.locator(".drafted").count() > 0
    chat.shoot("compared")


def the_conversation_has_room_and_its_end_is_in_view(chat):
    name = "Qwen3.6-35B-A3B-Instruct-Uncensored-Distilled-UD-Q4_K_XL-00001-of-00002"
    for width, height in (DESKTOP, PHONE, SMALL_PHONE, LANDSCAPE):
        chat.page.set_viewport_size({"width": width, "height": height})
        chat.click("New chat")
        chat.draft("15")
        chat.ask("\n" * 40 + STORY)
        chat.page.locator("#model").evaluate("(model, name) => model.textContent = name", name)
        assert chat.page.locator("#pane").bounding_box()["height"] > height / 2, (width, height)
        overflows = "(it) => it.scrollWidth > it.clientWidth"
        assert not any(chat.page.locator(it).evaluate(overflows) for it in ("html", "#pane")), (width, height)
        for selector in (".actions", "#send", "#clear", "#draft"):
            expect(chat.page.locator(selector)).to_be_in_viewport(ratio=0.99)
        expect(chat.answers.locator("span").last).to_be_in_viewport()
        chat.shoot(f"{width}x{height}")
    chat.ask("long\n" * 1000)
    expect(chat.alert).to_contain_text("start a new chat")
    expect(chat.alert).to_be_in_viewport(ratio=0.99)


def a_failure_names_its_cause_and_loses_nothing(chat):
    for key, cause in (("", "needs an API key"), (f"{KEY}\u201d", "character \u201d")):
        chat.page.get_by_label("API key").fill(key)
        chat.ask(STORY)
        expect(chat.alert).to_contain_text(cause)
        expect(chat.box).to_have_value(STORY)
    chat.enter_key()
    chat.page.evaluate(CUT_NEXT_REPLY, [8, True])
    chat.ask(STORY)
    expect(chat.alert).to_contain_text("connection to the server was lost")
    expect(chat.status).to_contain_text("Interrupted")
    chat.page.route("**/chat/completions", lambda route: route.abort("connectionrefused"))
    chat.ask(TABLE)
    expect(chat.alert).to_contain_text("cannot be reached")
    expect(chat.box).to_have_value(TABLE)
    expect(chat.answers).to_have_count(1)
    chat.shoot("failed")


def what_is_shown_as_sent_is_in_the_history(chat):
    chat.page.evaluate(CUT_NEXT_REPLY, [1, False])
    chat.box.fill(STORY)
    chat.send.dblclick()
    expect(chat.status).to_contain_text("Waiting in the queue")
    chat.send.dblclick()
    expect(chat.box).to_have_value(STORY)
    expect(chat.answers).to_have_count(0)

    chat.page.evaluate(CUT_NEXT_REPLY, [8, False])
    chat.begin(STORY)
    expect(chat.answers).to_contain_text("Ada")
    chat.click("Stop")
    expect(chat.status).to_contain_text("Stopped")
    begun = chat.answers.text_content()
    expect(chat.page.locator(".figures")).to_be_hidden()
    chat.ask(TABLE)
    assert [message["content"] for message in chat.bodies[-1]["messages"]] == [STORY, begun, TABLE]


def a_reply_that_is_cut_says_why(chat):
    chat.extra = {"max_tokens": 5}
    chat.ask(STORY)
    expect(chat.status).to_contain_text("limit")
    chat.extra = {"ignore_eos": True}
    chat.ask("7 " * 470)
    expect(chat.status).to_contain_text("context")


def a_conversation_survives_a_reload_and_new_chat(chat):
    chat.ask(STORY)
    shown = chat.page.locator("#turns").inner_text()
    chat.page.evaluate(CUT_NEXT_REPLY, [1, False])
    chat.begin(TABLE)
    expect(chat.status).to_contain_text("Waiting in the queue")
    chat.page.reload()
    expect(chat.box).to_have_value(TABLE)
    assert chat.page.locator("#turns").inner_text() == shown
    chat.click("New chat")
    expect(chat.answers).to_have_count(0)
    chat.page.reload()
    chat.click("Undo")
    assert chat.page.locator("#turns").inner_text() == shown
    chat.enter_key()
    chat.ask(TABLE)
    assert len(chat.bodies[-1]["messages"]) == 3


def text_stays_text_and_columns_line_up(chat):
    markup = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
    chat.ask_for(markup)
    assert chat.answers.inner_text() == markup == chat.page.locator(".user").inner_text()
    assert chat.page.locator("#turns img, #turns b").count() == 0 and chat.page.title() == "Redraft"

    chat.page.set_viewport_size({"width": PHONE[0], "height": PHONE[1]})
    code = "```\niii = 1  # a comment that is far too long for a phone\nWWW = 2\n```"
    answer = f"{code}\nSo:\n| i | n |\n|-|-|\n| a longer cell | 1 |"
    chat.ask_for(answer)
    assert chat.answers.last.inner_text() == answer
    boxes = "(all) => all.map((it) => it.getBoundingClientRect().toJSON())"
    cells = chat.answers.last.locator(".cell:nth-child(2)").evaluate_all(boxes)
    assert len(cells) == 3 and len({cell["x"] for cell in cells}) == 1, cells
    assert chat.answers.last.locator(".code").evaluate("(it) => it.scrollWidth > it.clientWidth")
    assert "monospace" in chat.answers.last.evaluate("(it) => getComputedStyle(it).fontFamily")
    chat.shoot("columns")

    chat.ask_for("<think>Hm.</think>Yes.")
    expect(chat.page.locator(".thought").last).to_have_text("ReasoningHm.")
    expect(chat.page.get_by_text("Reasoning").last).to_be_visible()


def in_chromium(*checks):
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback, "--no-proxy-server"])
        for check in checks:
            chat = Chat(browser, DESKTOP)
            check(chat)
            assert not chat.errors, chat.errors
            chat.page.close()


if __name__ == "__main__":
    in_chromium(
        run_again_gives_the_same_text_and_both_speeds,
        the_toy_offers_its_tasks_and_drafts_are_explained,
        the_conversation_has_room_and_its_end_is_in_view,
        a_failure_names_its_cause_and_loses_nothing,
        what_is_shown_as_sent_is_in_the_history,
        a_reply_that_is_cut_says_why,
        a_conversation_survives_a_reload_and_new_chat,
        text_stays_text_and_columns_line_up,
    )
