// The conversation: asking, running again, scrolling, and what survives a reload.

const TREE_SIZES = [7, 15, 31, 63];
const STORAGE_KEY = "redraft-chat";
// The browser's storage is small.
const MAX_EARLIER = 10;
// So near to the end, in pixels, the reader wants to follow the reply.
const NEAR_END = 40;

let turns = [];
// The conversations that New chat has put aside.
let earlier = [];
// Ends the run under way with the given ending.
let endRun = null;
// The element whose end is kept in view, unless the reader has scrolled away from it.
const scrolling = { target: null, follows: false, top: 0 };

function distanceToEnd() {
  return scrolling.target.getBoundingClientRect().bottom - byId("pane").getBoundingClientRect().bottom + 8;
}

function keepInView() {
  if (!scrolling.follows) return;
  byId("pane").scrollTop += distanceToEnd();
  scrolling.top = byId("pane").scrollTop;
}

function follow(target) {
  Object.assign(scrolling, { target, follows: true });
  keepInView();
}

function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
  if (message) follow(byId("contents"));
}

function showModel(name) {
  byId("model").textContent = byId("model").title = name;
}

function save() {
  const state = { turns, earlier, pictures, question: byId("question").value, draft: byId("draft").value };
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    if (turns.length) showError("The browser cannot store this conversation, so a reload would lose it.");
  }
}

function restore() {
  try {
    const state = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    if (!state) return;
    [byId("question").value, byId("draft").value, earlier] = [state.question, state.draft, state.earlier];
    setPictures(state.pictures ?? []);
    openChat(state.turns);
  } catch {
    // Storage is turned off, or holds something else.
    earlier = [];
    openChat([]);
  }
}

function addView(turn) {
  const view = new TurnView(turn);
  view.part(".again").onclick = () => run(view, byId("draft").value);
  view.part(".plain").onclick = () => run(view, "0");
  return view;
}

function openChat(opened) {
  turns = opened;
  showError("");
  byId("turns").replaceChildren();
  turns.forEach(addView);
  byId("undo").hidden = !earlier.length;
  if (turns.length) return follow(byId("contents"));
  [scrolling.follows, byId("pane").scrollTop] = [false, 0];
}

function newChat() {
  endRun?.("stopped");
  if (turns.length) earlier = [...earlier, turns].slice(-MAX_EARLIER);
  openChat([]);
}

function messagesFor(turn) {
  const history = turns.slice(0, turns.indexOf(turn)).flatMap((past) => [
    { role: "user", content: contentOf(past) },
    { role: "assistant", content: textOf(past.pieces, "content"), reasoning_content: textOf(past.pieces, "reasoning_content") },
  ]);
  return [...history, { role: "user", content: contentOf(turn) }];
}

function setRunning(end) {
  endRun = end;
  byId("send").textContent = end ? "Stop" : "Send";
  for (const button of document.querySelectorAll(".actions button")) button.disabled = Boolean(end);
}

// Keeps what a run has written. A question with no reply at all goes back into the box.
function settle(view, pieces, ending, figures) {
  const turn = view.turn, isFirst = !turn.ending, isWhole = !isBrokenOff(ending);
  if (isFirst && !pieces.length && !isWhole) {
    turns.pop();
    view.element.remove();
    byId("question").value = [turn.question, byId("question").value].filter(Boolean).join("\n");
    setPictures([...turn.pictures, ...pictures]);
    return follow(byId("contents"));
  }
  if (!isFirst && (pieces.length || isWhole)) turn.verdict = verdict(turn, pieces, ending, figures);
  const [before, now] = [wholeText(turn.pieces), wholeText(pieces)];
  // Later turns have answered this one's text, so only the last may grow.
  const hasGrown = turn === turns.at(-1) && now.startsWith(before) && now !== before;
  if (isFirst || hasGrown) Object.assign(turn, { pieces, ending });
  else if (isWhole && now === before) {
    turn.ending = ending;
    // The colours stay those of the last run with drafts, as the bars do.
    if (figures.timings.draft_n) turn.pieces = pieces;
  }
  if (isWhole) turn.runs.push(figures);
  view.show();
}

async function endingOf(finishReason, { cache_n, prompt_n, predicted_n }) {
  if (finishReason !== "length") return "done";
  const model = await describeModel().catch(() => null);
  return cache_n + prompt_n + predicted_n >= model?.max_model_len ? "context" : "limit";
}

async function run(view, draft) {
  const controller = new AbortController(), pieces = [], figures = { draft, timings: null };
  let ownEnding = null;
  const end = (ending) => {
    if (controller.signal.aborted) return;
    controller.abort();
    setRunning(null);
    settle(view, pieces, ending, figures);
    save();
  };
  const body = { messages: messagesFor(view.turn), seed: view.turn.seed };
  if (draft) body.draft = /^\d+$/.test(draft) ? Number(draft) : draft;
  setRunning(end);
  showError("");
  view.begin();
  view.setStatus("Waiting for the server…");
  follow(view.element);
  try {
    for await (const { choices: [choice], timings, prompt_progress, model } of streamChat(body, controller.signal)) {
      if (controller.signal.aborted) return;
      if (choice.delta.role) showModel(model);
      figures.timings = timings ?? figures.timings;
      for (const field of ["reasoning_content", "content"].filter((field) => choice.delta[field])) {
        pieces.push([field, choice.delta[field], timings.origin]);
        view.write(pieces.at(-1));
      }
      view.setStatus(progressText(prompt_progress, timings));
      if (choice.finish_reason) ownEnding = await endingOf(choice.finish_reason, timings);
    }
    end(ownEnding);
  } catch (error) {
    if (controller.signal.aborted) return;
    end("failed");
    showError(error.message);
  }
}

function progressText(prompt, timings) {
  if (prompt) return `Reading the conversation: ${prompt.processed} of ${prompt.total} tokens…`;
  if (!timings) return "Waiting in the queue for a free slot…";
  // A first round's tokens come all at once, and say nothing of the speed.
  const speed = timings.predicted_ms > 100 ? `, ${timings.predicted_per_second.toFixed(1)} tokens/s` : "";
  return `Writing: ${timings.predicted_n} tokens${speed}…`;
}

function ask(question, pictures = []) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  turns.push({ question, pictures, seed, pieces: [], ending: null, runs: [], verdict: null });
  run(addView(turns.at(-1)), byId("draft").value);
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  const [question, sent] = [byId("question").value, pictures];
  if (endRun || unreadPictures || !(question.trim() || sent.length)) return;
  byId("question").value = "";
  setPictures([]);
  ask(question, sent);
};
byId("send").onclick = (event) => {
  // The second click of a double click would stop what the first has sent, or send what it has stopped.
  if (event.detail > 1 || endRun) event.preventDefault();
  if (event.detail <= 1) endRun?.("stopped");
};
byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
};
byId("clear").onclick = () => {
  newChat();
  save();
};
byId("undo").onclick = () => {
  endRun?.("stopped");
  const previous = earlier.pop();
  // A conversation that was begun meanwhile goes to the back, where Undo reaches it last.
  if (turns.length) earlier.unshift(turns);
  openChat(previous);
  save();
};
for (const task of byId("tasks").children) {
  task.onclick = (event) => {
    if (event.detail > 1) return;
    newChat();
    ask(task.textContent);
  };
}
byId("pane").onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = byId("pane");
  if (!scrolling.target || Math.abs(scrollTop - scrolling.top) < 1) return;
  // The pane also scrolls when its contents shrink, and is at its end then.
  const isAtEnd = scrollHeight - scrollTop - clientHeight < 1, distance = distanceToEnd();
  const hasArrived = scrollTop > scrolling.top && Math.abs(distance) < NEAR_END;
  scrolling.follows = hasArrived || (isAtEnd && (scrolling.follows || distance > -NEAR_END));
  scrolling.top = scrollTop;
};
const resizes = new ResizeObserver(keepInView);
for (const id of ["pane", "contents"]) resizes.observe(byId(id));
addEventListener("pagehide", () => {
  endRun?.("failed");
  save();
});

for (let length = 1; length <= MAX_DRAFTS; length++) add(byId("draft"), "option", "", length);
for (const size of TREE_SIZES) add(byId("draft"), "option", "", `tree:${size}`);
byId("toy").hidden = !IS_TOY;
byId("attach").hidden = IS_TOY;
restore();
// Without the key this fails, and shows the field for it.
const nameModel = () => describeModel().then(({ id }) => showModel(id), () => {});
byId("key").onchange = nameModel;
nameModel();
