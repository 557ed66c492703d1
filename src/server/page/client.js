// Talks to the server, and turns each failure into a sentence.

const byId = (id) => document.getElementById(id);

async function request(path, options = {}) {
  const key = byId("key").value.trim();
  // A header holds bytes, and the server compares them with those of its key in UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "content-type": "application/json", authorization: `Bearer ${keyBytes}` };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("lock").hidden = false;
    throw new Error(keyProblem(key));
  }
  const { error } = await response.json().catch(() => ({}));
  const remedy = ["context_length_exceeded", "request_too_large"].includes(error?.code) ? " Shorten the message, or start a new chat." : "";
  throw new Error(`The server answered ${response.status}${error?.message ? `: ${error.message}` : ""}.${remedy}`);
}

function keyProblem(key) {
  if (!key) return "This server needs an API key. Enter it below.";
  const unusual = key.match(/[^ -~]/u);
  return `The API key is wrong.${unusual ? ` It has the character ${unusual}, which may have come with copying.` : ""}`;
}

async function describeModel() {
  return (await (await request("v1/models")).json()).data[0];
}

// The chunks of a streamed reply.
async function* streamChat(body, signal) {
  const options = { stream: true, timings_per_token: true, return_progress: true };
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify({ ...body, ...options }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(`The reply failed: ${chunk.error.message}.`);
      yield chunk;
    }
  }
  throw new Error("The connection to the server was lost before the reply ended.");
}
