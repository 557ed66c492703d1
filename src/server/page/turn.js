// One question with its reply, and the figures of each time that it was run.
//
// A turn is { question, pictures, seed, pieces, ending, runs, verdict }. A piece is [field, text, origin], and a run is
// { draft, timings }.

const MAX_DRAFTS = 15;
const ENDINGS = {
  limit: "Cut off at the server's limit on a reply's length.",
  context: "Cut off, because the conversation fills the model's context. Start a new chat to go on.",
  stopped: "Stopped before the reply ended.",
  failed: "Interrupted before the reply ended.",
};

const isBrokenOff = (ending) => ending === "stopped" || ending === "failed";
const textOf = (pieces, field) => pieces.filter((piece) => piece[0] === field).map((piece) => piece[1]).join("");
const wholeText = (pieces) => pieces.map((piece) => piece[1]).join("");
const draftName = (draft) => ({ "": "server's", 0: "0 (plain)" })[draft] ?? draft;
const speedOf = (run) => run.timings.predicted_per_second;

// What running a turn again has shown.
function verdict(turn, pieces, ending, run) {
  const [before, now] = [wholeText(turn.pieces), wholeText(pieces)];
  const isCut = [turn.ending, ending].some(isBrokenOff);
  if (isCut && (before.startsWith(now) || now.startsWith(before))) return "The same text, as far as both runs went.";
  if (before !== now) return "The text differed, so the first is kept. Has the server's model or a setting changed?";
  const others = turn.runs.filter((other) => other.draft !== run.draft);
  const other = others.findLast((other) => other.draft === "0") ?? others.at(-1) ?? turn.runs.at(-1);
  const [fast, slow] = [run, other].sort((a, b) => speedOf(b) - speedOf(a));
  if (!speedOf(slow)) return "The same text.";
  const length = (run) => (run.draft ? `draft length ${draftName(run.draft)}` : "the server's draft length");
  const at = (run) => `${speedOf(run).toFixed(1)} tokens/s at ${length(run)}`;
  return `The same text, ${(speedOf(fast) / speedOf(slow)).toFixed(2)} times as fast: ${at(fast)}, against ${at(slow)}.`;
}

class TurnView {
  constructor(turn) {
    this.turn = turn;
    this.element = byId("turns").appendChild(byId("turn").content.firstElementChild.cloneNode(true));
    const question = new TextView(this.part(".user"));
    question.write(turn.question);
    question.endLine();
    this.part(".user").hidden = !turn.question;
    turn.pictures?.forEach((url, index) => addThumbnail(this.part(".sent"), url, index));
    this.show();
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  setStatus(text) {
    this.part(".status").textContent = text;
  }

  // Empties the reply, for a run to write it.
  begin() {
    this.texts = { reasoning_content: new TextView(this.part(".reasoning")), content: new TextView(this.part(".answer")) };
    for (const selector of [".thought", ".figures", ".actions"]) this.part(selector).hidden = true;
    this.part(".verdict").textContent = "";
  }

  write([field, text, origin]) {
    if (field === "reasoning_content") this.part(".thought").hidden = false;
    this.texts[field].write(text, origin);
  }

  // Shows the turn as it is kept.
  show() {
    const { pieces, ending, runs, verdict } = this.turn;
    this.begin();
    pieces.forEach((piece) => this.write(piece));
    Object.values(this.texts).forEach((text) => text.endLine());
    this.setStatus(ENDINGS[ending] ?? (textOf(pieces, "content") ? "" : "The model gave no answer."));
    this.part(".verdict").textContent = verdict ?? "";
    this.part(".actions").hidden = false;
    this.part(".plain").hidden = runs.some((run) => run.draft === "0");
    this.part(".figures").hidden = !runs.length;
    this.showRuns(runs);
  }

  showRuns(runs) {
    this.part(".runs").replaceChildren();
    for (const { draft, timings } of runs) {
      const row = add(this.part(".runs"), "tr", "");
      const accepted = timings.draft_n ? `${timings.draft_n_accepted} of ${timings.draft_n}` : "–";
      const cells = [draftName(draft), timings.predicted_n, timings.predicted_per_second.toFixed(1), accepted];
      cells.forEach((text) => add(row, "td", "", text));
    }
    const shares = runs.findLast((run) => run.timings.draft_n)?.timings.acceptance_by_position ?? [];
    this.part("figure").hidden = !shares.length;
    this.part(".positions").replaceChildren();
    for (const share of shares.slice(0, MAX_DRAFTS)) {
      add(this.part(".positions"), "li", "", Math.round(100 * share)).style.setProperty("--share", `${100 * share}%`);
    }
  }
}
