// node ask.js CLIENT BASE_URL PROMPT...: prints, for each prompt, what the client made of its answer.
const [client, baseURL, ...prompts] = process.argv.slice(2);
const model = "claude-sonnet-4-6";
const apiKey = "dummy-key";
const schema = { type: "object", properties: { city: { type: "string" }, days: { type: "integer" } } };

async function anthropicSdk(prompt) {
  const { default: Anthropic } = await import("@anthropic-ai/sdk");
  const stream = new Anthropic({ apiKey, baseURL }).messages.stream({
    model,
    max_tokens: 1024,
    messages: [{ role: "user", content: prompt }],
    tools: [{ name: "weather", input_schema: schema }],
  });
  let text = "";
  stream.on("text", (piece) => (text += piece));
  const { content } = await stream.finalMessage();
  return { text, calls: content.filter((block) => block.type === "tool_use").map((call) => call.input) };
}

async function vercel(prompt) {
  const { jsonSchema, streamText, tool } = await import("ai");
  const { createAnthropic } = await import("@ai-sdk/anthropic");
  const calls = [];
  const result = streamText({
    model: createAnthropic({ apiKey, baseURL })(model),
    prompt,
    tools: { weather: tool({ inputSchema: jsonSchema(schema), execute: (input) => calls.push(input) }) },
    experimental_telemetry: { isEnabled: false },
    onError() {},
  });
  // `textStream` hides an `error` event, so it is the reader that most easily misses a failure.
  let text = "";
  for await (const piece of result.textStream) text += piece;
  return { text, calls };
}

const ask = { "anthropic-sdk": anthropicSdk, vercel }[client];
for (const prompt of prompts) {
  console.log(JSON.stringify(await ask(prompt).catch((error) => ({ error: String(error) }))));
}
