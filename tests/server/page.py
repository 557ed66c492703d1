"""Uses the page of a server of the demo pair in Chromium. Usage: page.py SERVER_URL API_KEY [SCREENSHOT]"""

import os
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

URL, KEY, *SCREENSHOT = sys.argv[1:]
STORY = "Tell a story about Ada the fox in the forest."
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
CHROMIUM = os.environ.get("REDRAFT_TEST_CHROMIUM") or shutil.which("chromium")
if not CHROMIUM:
    sys.exit("install chromium, or name a browser in REDRAFT_TEST_CHROMIUM")
# Only there to turn a hang into a failure.
expect.set_options(timeout=120_000)

with sync_playwright() as playwright:
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback, "--no-proxy-server"])
    page = browser.new_page(viewport={"width": 900, "height": 620})
    errors: list[Exception] = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(URL)
    message, answers = page.get_by_label("Message"), page.locator(".answer")

    def ask(question: str) -> None:
        count = answers.count()
        message.fill(question)
        message.press("Enter")
        expect(answers).to_have_count(count + 1)
        expect(page.locator("#send")).to_have_text("Send")

    ask(STORY)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(message).to_have_value(STORY)
    page.get_by_label("API key").fill(KEY)

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Draft length").select_option("7")
    ask(STORY)
    story = answers.last.inner_text()
    assert story.startswith("Ada the fox lived in the forest."), story
    colours = {
        answers.locator(f".{origin}").first.evaluate("span => getComputedStyle(span).backgroundColor")
        for origin in ("drafted", "corrected", "target")
    }
    assert len(colours) == 3, colours
    expect(page.locator("#speed")).to_contain_text("tokens/s")
    expect(page.locator("#positions li")).to_have_count(7)
    for path in SCREENSHOT:
        page.screenshot(path=path)

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Draft length").select_option("0")
    ask(STORY)
    assert answers.last.inner_text() == story and answers.locator(".drafted").count() == 0

    # The real server is made to answer with markup.
    def force_markup(route) -> None:
        grammar = 'start: "' + MARKUP.replace('"', '\\"') + '"'
        route.continue_(post_data={**route.request.post_data_json, "structured_outputs": {"grammar": grammar}})

    page.route("**/chat/completions", force_markup)
    ask(MARKUP)
    assert answers.last.inner_text() == MARKUP == page.locator(".user").last.inner_text()
    assert page.locator("#turns img, #turns b").count() == 0 and page.title() == "Redraft"
    assert not errors, errors
